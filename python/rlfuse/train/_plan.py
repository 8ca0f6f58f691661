"""Which tasks each step samples and which validate, all from the seed and the step alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rlfuse.data import Task
from rlfuse.rollout._records import Request, Sampling

# Enough to see a change, and few enough that long answers on a CPU don't hold up the start.
_HELD_OUT = 32


@dataclass(frozen=True, kw_only=True)
class Plan:
    train: Sequence[Task]
    val: Sequence[Task]
    steps: int
    prompts_per_step: int
    group_size: int
    sampling: Sampling
    seed: int

    def requests(self, step: int) -> list[Request]:
        """The groups of `step`, from 1. Each epoch takes every task once, in a new order."""
        requests = []
        for index in range((step - 1) * self.prompts_per_step, step * self.prompts_per_step):
            epoch, place = divmod(index, len(self.train))
            task = self.train[_order(len(self.train), self.seed, epoch)[place]]
            seed = self.seed << 64 | index
            requests.append(
                Request(task=task, count=self.group_size, sampling=self.sampling, seed=seed)
            )
        return requests

    def validation(self) -> list[Request]:
        greedy = replace(self.sampling, temperature=0.0)
        return [Request(task=task, count=1, sampling=greedy, seed=0) for task in self.val]

    def tasks_used(self) -> list[Task]:
        order = _order(len(self.train), self.seed, 0)[: self.steps * self.prompts_per_step]
        return [*self.val, *(self.train[index] for index in order)]


def hold_out(tasks: Sequence[Task], size: int | None) -> tuple[list[Task], list[Task]]:
    """Split into training and validation tasks, alike for every seed so that runs compare."""
    size = size or max(min(_HELD_OUT, len(tasks) // 4), 1)
    if size >= len(tasks):
        raise ValueError(
            f"holding out {size} of {len(tasks)} tasks for validation leaves none to train on; "
            "lower data.val_size or set data.val"
        )
    order = np.random.default_rng(0).permutation(len(tasks))
    return [tasks[i] for i in sorted(order[size:])], [tasks[i] for i in order[:size]]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 1]).permutation(count)
