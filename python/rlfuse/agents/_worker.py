"""A worker: it holds the agent, and runs each attempt in one of its slots."""

import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from rlfuse._user_code import describe_error
from rlfuse.agents._agent import Assignment, Outcome
from rlfuse.agents._command import Command
from rlfuse.agents._slot import Slot


class WorkerLost(Exception):
    """The worker itself died or stopped answering."""


class Worker(Protocol):
    async def start(self, agent: bytes, paths: Sequence[str]) -> None:
        """Load the pickled agent, whose modules may lie in `paths`."""

    async def run(self, assignment: Assignment) -> Outcome:
        """Run an attempt, beside any others."""

    async def stop(self, attempt_id: str) -> None:
        """Kill an attempt's processes, if it is running."""

    async def close(self) -> None:
        """Kill every process."""


class SlotWorker:
    def __init__(self) -> None:
        self._agent: Any = None
        self._idle: list[Slot] = []
        self._busy: dict[str, Slot] = {}

    async def start(self, agent: bytes, paths: Sequence[str]) -> None:
        sys.path += [path for path in paths if path not in sys.path]
        try:
            self._agent = pickle.loads(agent)
        except Exception as error:
            raise ValueError(f"a worker can't load the agent: {describe_error(error)}") from None
        _import_lazy_modules()

    async def run(self, assignment: Assignment) -> Outcome:
        slot = self._busy[assignment.attempt_id] = self._free_slot()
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

    async def stop(self, attempt_id: str) -> None:
        if slot := self._busy.get(attempt_id):
            slot.kill()

    async def close(self) -> None:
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


def _import_lazy_modules() -> None:
    """`openai` imports most of itself at the first call, which every slot would repeat."""
    if "openai" in sys.modules:
        with suppress(ImportError):
            __import__("openai.resources.chat")
