"""The replay buffer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlfuse.control._records import Transitions
from rlfuse.train import State


class Sample(NamedTuple):
    states: Tensor
    state_actions: Tensor  # joined, as the critics take them
    rewards: Tensor
    terminated: Tensor
    next_states: Tensor


class Replay:
    """The latest `capacity` transitions, as the rows of one table that is allocated once."""

    def __init__(self, capacity: int, state_size: int, action_size: int) -> None:
        width = 2 * state_size + action_size + 2
        try:
            self._rows = torch.empty(capacity, width, dtype=torch.float32)
        except RuntimeError:
            raise ValueError(
                f"algorithm.buffer_size={capacity} needs {4 * capacity * width / 2**30:,.1f} GiB, "
                "which can't be allocated"
            ) from None
        self._state_size, self._pair_size = state_size, state_size + action_size
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self._rows))

    def add(self, steps: Transitions) -> None:
        columns = steps.states, steps.actions, steps.rewards, steps.terminated, steps.next_states
        rows = torch.from_numpy(np.column_stack(columns))
        self._append(rows, self.added + len(rows))

    def _append(self, rows: Tensor, added: int) -> None:
        rows = rows[-len(self._rows) :]
        self._rows[torch.arange(added - len(rows), added) % len(self._rows)] = rows
        self.added = added

    def sample(self, count: int, generator: torch.Generator) -> Sample:
        rows = self._rows.index_select(0, torch.randint(len(self), (count,), generator=generator))
        pair = self._pair_size
        return Sample(
            states=rows[:, : self._state_size],
            state_actions=rows[:, :pair],
            rewards=rows[:, pair],
            terminated=rows[:, pair + 1],
            next_states=rows[:, pair + 2 :],
        )

    def state_dict(self) -> State:
        """Only the rows in use, oldest first."""
        rows = self._rows[: len(self)].roll(-self.added, 0)
        return {"rows": rows, "added": self.added}

    def load_state_dict(self, state: State) -> None:
        if len(state["rows"]) < min(state["added"], len(self._rows)):
            raise ValueError(
                f"the saved replay buffer was full at {len(state['rows']):,} transitions, so "
                f"algorithm.buffer_size can't grow to {len(self._rows):,}"
            )
        self._append(state["rows"], state["added"])
