"""Single steps from a caller's loop, joined into the experience that learners take."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rlfuse.control._records import Experience, Transitions
from rlfuse.train import State

RECENT = 100  # episodes in a mean return

GroupId = str | int | None


class Row(NamedTuple):
    """A row of `Transitions`."""

    state: Any
    action: np.ndarray
    reward: float
    next_state: Any  # None until the next step tells
    terminated: bool
    cut: bool


@dataclass
class Stream:
    """One group's steps since the last update, and its episodes' returns."""

    rows: list[Row] = field(default_factory=list)
    running: float = 0.0
    ended: list[float] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))

    def add(self, row: Row) -> None:
        if self.rows and not (last := self.rows[-1]).cut:
            if last.next_state is None:
                self.rows[-1] = last._replace(next_state=row.state)
            elif not np.array_equal(last.next_state, row.state):
                self.rows[-1] = last._replace(cut=True)
        self.rows.append(row)
        self.running += row.reward
        if row.cut:
            self.ended.append(self.running)
            self.recent.append(self.running)
            self.running = 0.0

    def experience(self, group: GroupId) -> Experience | None:
        if not (rows := self.rows[: self._complete()]):
            return None
        steps = Transitions.stack(rows)
        return Experience(group=repr(group), transitions=steps, returns=tuple(self.ended))

    def forget_experience(self) -> None:
        self.rows, self.ended = self.rows[self._complete() :], []

    def _complete(self) -> int:
        return len(self.rows) - bool(self.rows and self.rows[-1].next_state is None)

    def state_dict(self) -> State:
        rows = [
            [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in row] for row in self.rows
        ]
        returns = {"running": self.running, "ended": list(self.ended), "recent": list(self.recent)}
        return {"rows": rows, **returns}

    @classmethod
    def from_state(cls, state: State) -> "Stream":
        rows = [
            Row._make(x.numpy().copy() if isinstance(x, torch.Tensor) else x for x in row)
            for row in state["rows"]
        ]
        return cls(rows, state["running"], list(state["ended"]), deque(state["recent"], RECENT))
