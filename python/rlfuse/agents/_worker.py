"""A worker of agents, and the connection by which any worker calls the driver.

Ray starts a worker, which then connects: a Ray call per attempt would cost as much CPU as all else
together. It runs each attempt in a fork, so the agent's imports cost time and memory only once.
"""

import asyncio
import os
import pickle
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from rlfuse._subprocess import Child, ChildEnded, ChildRaised
from rlfuse._user_code import add_import_paths, describe_error
from rlfuse.agents._agent import AgentRunner, AttemptRequest, AttemptResult, Command


@dataclass(frozen=True, kw_only=True)
class DriverAddress:
    """Where the driver listens. Neither end unpickles anything from a peer without the secret."""

    host: str
    port: int
    secret: bytes = field(repr=False)

    def connect(self) -> Connection:
        with socket.create_connection((self.host, self.port), timeout=None) as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(peer.detach())
        answer_challenge(connection, self.secret)
        deliver_challenge(connection, self.secret)
        return connection


@contextmanager
def accepting(
    listener: socket.socket, host: str, serve: Callable[[Connection], None], timeout: int = 0
) -> Iterator[DriverAddress]:
    """Call `serve`, in a new thread, with each worker that connects. It closes the connection.

    With a `timeout`, a read or write that is stuck for that many seconds raises `OSError`.
    """
    address = DriverAddress(
        host=host, port=listener.getsockname()[1], secret=secrets.token_bytes(32)
    )
    closing = threading.Event()
    peers: dict[socket.socket, threading.Thread] = {}

    def accept() -> None:
        while not closing.is_set():
            with suppress(TimeoutError, ConnectionError):
                peer, _ = listener.accept()
                peers[peer] = thread = threading.Thread(target=admit, args=(peer,), daemon=True)
                thread.start()

    def admit(peer: socket.socket) -> None:
        with peer, suppress(EOFError, OSError, AuthenticationError):
            peer.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", timeout, 0))
            connection = Connection(os.dup(peer.fileno()))
            deliver_challenge(connection, address.secret)
            answer_challenge(connection, address.secret)
            serve(connection)
        del peers[peer]

    with listener:
        listener.settimeout(0.05)
        (acceptor := threading.Thread(target=accept, daemon=True)).start()
        try:
            yield address
        finally:
            closing.set()
            acceptor.join()
            for peer, thread in list(peers.items()):
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
                thread.join(60)


def work(driver: DriverAddress, agent: bytes, paths: Sequence[str]) -> str | None:
    """Serve until the driver sends None or hangs up, or return why the agent can't be loaded.

    The agent is pickled, and its modules may lie in `paths`. The driver sends assignments, and the
    ids of attempts to stop. Each assignment gets one result back.
    """
    add_import_paths(paths)
    try:
        loaded = pickle.loads(agent)
    except Exception as error:
        return f"a worker can't load the agent: {describe_error(error)}"
    if "openai" in sys.modules:  # it imports most of itself at the first call, in every fork
        with suppress(ImportError):
            __import__("openai.resources.chat")
            __import__("openai.resources.responses")
    with driver.connect() as connection, suppress(EOFError, OSError):
        asyncio.run(_AgentProcesses(loaded, connection).serve())
    return None


class _AgentProcesses:
    """Each runs one attempt at a time. An event loop waits for them, as threads and forks clash."""

    def __init__(self, agent: Any, driver: Connection) -> None:
        self._agent, self._driver = agent, driver
        self._idle: dict[str, Child] = {}  # by the name that the driver gave
        self._attempts: dict[str, asyncio.Task[AttemptResult]] = {}

    async def serve(self) -> None:
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._driver, readable.set)
        try:
            while True:
                while not self._driver.poll():
                    readable.clear()
                    await readable.wait()
                if (message := self._driver.recv()) is None:
                    return
                if isinstance(message, AttemptRequest):
                    task = asyncio.create_task(self._run(message))
                    self._attempts[message.attempt_id] = task
                    task.add_done_callback(partial(self._report, message.attempt_id))
                elif message in self._attempts:
                    self._attempts[message].cancel()
        finally:
            for task in self._attempts.values():
                task.cancel()
            await asyncio.gather(*self._attempts.values(), return_exceptions=True)
            for child in self._idle.values():
                child.stop(patience=0)

    async def _run(self, assignment: AttemptRequest) -> AttemptResult:
        """Cancelling it kills the attempt's processes."""
        try:
            child = self._child(assignment.process)
        except OSError as error:
            return AttemptResult(error=f"no process could be started for the agent: {error}")
        try:
            result: AttemptResult = await child.call_async("run", assignment)
        except ChildEnded as ended:
            return AttemptResult(error=f"the agent's process {ended}")
        except ChildRaised as error:
            result = AttemptResult(error=str(error))
        if isinstance(self._agent, Command):
            child.stop(patience=0)  # and with it whatever the command left running
        else:
            self._idle[assignment.process] = child
        return result

    def _child(self, name: str) -> Child:
        if (child := self._idle.pop(name, None)) is not None:
            if child.alive:
                return child
            child.stop(patience=0)
        return Child.fork(AgentRunner(self._agent))

    def _report(self, attempt_id: str, task: asyncio.Task[AttemptResult]) -> None:
        del self._attempts[attempt_id]
        if task.cancelled():
            result = AttemptResult(error="the agent was stopped")
        elif error := task.exception():
            result = AttemptResult(error=f"its worker failed: {describe_error(error)}")
        else:
            result = task.result()
        with suppress(OSError):  # the driver has gone
            self._driver.send((attempt_id, result))
