"""A data set of agents' tasks, as the tasks that the training loop draws from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlfuse.agents._algorithm import Dataset
from rlfuse.agents._schema import to_json
from rlfuse.data import Task

_SHOWN_CHARS = 1000


@dataclass(frozen=True, kw_only=True)
class AgentTask(Task):
    """Its prompt is only shown in reports: the agent writes the real ones."""

    input: Any


class AgentTasks(Sequence[Task]):
    """Reads a row only when it is asked for."""

    def __init__(self, name: str, rows: Dataset, limit: int | None = None) -> None:
        self._name, self._rows = name, rows
        self._places = range(len(rows))[:limit]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in self._places[index]]
        place = self._places[index]
        row, origin = self._rows[place], f"{self._name}[{place}]"
        shown = row if isinstance(row, str) else to_json(row, origin)
        return AgentTask(
            input=row,
            prompt=({"role": "user", "content": shown[:_SHOWN_CHARS]},),
            extra=row if isinstance(row, Mapping) else {},
            origin=origin,
        )
