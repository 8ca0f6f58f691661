"""The driver's end of one worker."""

import asyncio
import hmac
import secrets
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing, suppress
from typing import Any

from rlfuse._user_code import import_paths
from rlfuse.agents._agent import Assignment, Outcome
from rlfuse.agents._link import SECRET_BYTES, Address, receive, send
from rlfuse.agents._proxy import Proxy

Launch = Callable[[Address, bytes, Sequence[str]], Coroutine[Any, Any, None]]
"""Runs `_worker.work` somewhere, and lasts as long as it does. Cancelling it kills the worker."""

_START_SECONDS = 600
_CLOSE_SECONDS = 30

_Line = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class WorkerLost(Exception):
    """The worker itself died or stopped answering."""


class WorkerHandle:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []  # its life, then the reading of its line
        self._writer: asyncio.StreamWriter | None = None
        self._awaited: dict[str, asyncio.Future[Outcome]] = {}
        self._loss: WorkerLost | None = None

    async def start(self, launch: Launch, agent: bytes, proxy: Proxy) -> None:
        """Return once the worker has loaded the agent."""
        secret = secrets.token_bytes(SECRET_BYTES)
        line: asyncio.Future[_Line] = asyncio.get_running_loop().create_future()

        async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(EOFError, OSError):
                given = await asyncio.wait_for(reader.readexactly(SECRET_BYTES), _START_SECONDS)
                if hmac.compare_digest(given, secret) and not line.done():
                    return line.set_result((reader, writer))
            writer.close()

        listener = proxy._listen(0)
        address = Address(host=proxy._running.host, port=listener.getsockname()[1], secret=secret)
        with closing(await asyncio.start_server(admit, sock=listener)):
            self._watch(life := asyncio.create_task(launch(address, agent, import_paths())))
            either: list[asyncio.Future[Any]] = [line, life]
            await asyncio.wait(either, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if life.done() and isinstance(life.exception(), ValueError):
            life.result()
        if not line.done():
            cause = life.exception() if life.done() else f"it took over {_START_SECONDS} s"
            raise RuntimeError(f"a worker couldn't start: {cause}")
        reader, self._writer = line.result()
        self._watch(asyncio.create_task(self._read(reader)))

    def run(self, assignment: Assignment) -> asyncio.Future[Outcome]:
        self._send(assignment)
        outcome = self._awaited[assignment.attempt_id] = asyncio.get_running_loop().create_future()
        return outcome

    def stop(self, attempt_id: str) -> None:
        """Have the attempt's processes killed. Its outcome follows."""
        self._send(attempt_id)

    async def close(self) -> None:
        """Hang up, so that it kills its agents, and then kill it."""
        for outcome in self._awaited.values():
            outcome.cancel()
        if self._writer is not None:
            with suppress(OSError):
                self._writer.write_eof()
            await asyncio.wait(self._tasks[:1], timeout=_CLOSE_SECONDS)
            self._writer.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _send(self, message: Assignment | str) -> None:
        assert self._writer is not None
        if self._loss is not None:
            raise self._loss
        send(self._writer, message)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                attempt_id, result = await receive(reader)
                if not (outcome := self._awaited.pop(attempt_id)).done():
                    outcome.set_result(result)

    def _watch(self, task: asyncio.Task[None]) -> None:
        self._tasks.append(task)
        task.add_done_callback(self._lose)

    def _lose(self, task: asyncio.Task[None]) -> None:
        cause = None if task.cancelled() else task.exception()
        self._loss = self._loss or WorkerLost(str(cause or "its process ended"))
        for outcome in self._awaited.values():
            if not outcome.done():
                outcome.set_exception(self._loss)
                outcome.exception()  # its waiter may be cancelled first, which asyncio would log
