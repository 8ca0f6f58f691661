"""A run's training and validation tasks."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np

from rlfuse.data._config import DataConfig
from rlfuse.data._sources import Source, read_tasks
from rlfuse.data._task import Task

# Enough to see a change, and few enough that long answers on a CPU don't hold up the start.
_HELD_OUT = 32


def load_splits(
    config: DataConfig, train_data: Source | None = None, val_data: Source | None = None
) -> tuple[Sequence[Task], Sequence[Task]]:
    """`train_data` and `val_data` replace the sources that `config` names."""
    read = partial(read_tasks, prompt_key=config.prompt_key, answer_key=config.answer_key)
    train = list(read(config.train if train_data is None else train_data))
    val_source = config.val if val_data is None else val_data
    if val_source is None:
        return hold_out(train, config.val_size)
    return train, list(islice(read(val_source), config.val_size))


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
