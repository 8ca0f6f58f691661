"""A worker: it holds the agent, and runs each attempt that it is sent in one of its slots."""

import asyncio
import pickle
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from rlfuse._user_code import add_import_paths, describe_error
from rlfuse.agents._agent import Assignment, Outcome
from rlfuse.agents._command import Command
from rlfuse.agents._link import Address, receive, send
from rlfuse.agents._slot import Slot


async def work(driver: Address, agent: bytes, paths: Sequence[str]) -> None:
    """Serve until the driver hangs up. The agent is pickled, and its modules may lie in `paths`.

    The driver sends assignments, and the ids of attempts to stop. Each gets one outcome back.
    """
    slots = _Slots(_load(agent, paths))
    reader, writer = await asyncio.open_connection(driver.host, driver.port)
    writer.write(driver.secret)

    async def run(assignment: Assignment) -> None:
        send(writer, (assignment.attempt_id, await slots.run(assignment)))

    with closing(writer), closing(slots):
        async with asyncio.TaskGroup() as attempts:
            with suppress(EOFError, OSError):
                while True:
                    if isinstance(message := await receive(reader), str):
                        slots.stop(message)
                    else:
                        attempts.create_task(run(message))
            slots.close()


class _Slots:
    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._idle: list[Slot] = []
        self._busy: dict[str, Slot] = {}
        self._closed = False

    async def run(self, assignment: Assignment) -> Outcome:
        if self._closed:
            return Outcome(error="its worker was shut down")
        try:
            slot = self._busy[assignment.attempt_id] = self._free_slot()
        except OSError as error:
            return Outcome(error=f"no process could be started for the agent: {error}")
        reusable = False
        try:
            outcome = await slot.run(assignment)
            # Ending a command's slot also ends whatever the command left running.
            reusable = slot.alive and not isinstance(self._agent, Command)
            return outcome
        finally:
            del self._busy[assignment.attempt_id]
            if reusable:
                self._idle.append(slot)
            else:
                slot.close()

    def stop(self, attempt_id: str) -> None:
        if slot := self._busy.get(attempt_id):
            slot.kill()

    def close(self) -> None:
        self._closed = True
        for slot in self._busy.values():
            slot.kill()
        while self._idle:
            self._idle.pop().close()

    def _free_slot(self) -> Slot:
        while self._idle:
            if (slot := self._idle.pop()).alive:
                return slot
            slot.close()
        return Slot(self._agent)


def _load(agent: bytes, paths: Sequence[str]) -> Any:
    add_import_paths(paths)
    try:
        loaded = pickle.loads(agent)
    except Exception as error:
        raise ValueError(f"a worker can't load the agent: {describe_error(error)}") from None
    if "openai" in sys.modules:  # it imports most of itself at the first call, in every slot
        with suppress(ImportError):
            __import__("openai.resources.chat")
    return loaded
