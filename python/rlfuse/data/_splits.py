"""A run's training and validation tasks."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from rlfuse.config import ARITHMETIC, DataSection
from rlfuse.data._columns import Columns
from rlfuse.data._hub import TRAIN_SPLITS, VAL_SPLITS, Subset
from rlfuse.data._sources import Source, check_options, source_tasks
from rlfuse.data._store import select, store
from rlfuse.data._task import Task

# Enough to see a change, and few enough that long answers on a CPU don't hold up the start.
_HELD_OUT = 32


def load_splits(
    config: DataSection, train_data: Source | None = None, val_data: Source | None = None
) -> tuple[Sequence[Task], Sequence[Task]]:
    """`train_data` and `val_data` replace the sources that `config` names."""
    train, val = read_splits(config, train_data, val_data)
    source = config.train if train_data is None else train_data
    built_in = isinstance(source, str) and source == ARITHMETIC
    keep = list if built_in or isinstance(source, list | tuple) else store
    if val is None:
        return hold_out(keep(train), config.val_size)
    val_tasks = store(islice(val, config.val_size))  # first, as its mistakes are found sooner
    return keep(train), val_tasks


def read_splits(
    config: DataSection, train_data: Source | None = None, val_data: Source | None = None
) -> tuple[Iterator[Task], Iterator[Task] | None]:
    """Return unread streams of the training tasks and, unless held out, the validation tasks."""
    train = config.train if train_data is None else train_data
    val = config.val if val_data is None else val_data
    if val is None and config.val_split is not None:
        val = train
    sources = [train] if val is None else [train, val]
    check_options(sources, "data.", hub_config=config.hub_config, decimal_mark=config.decimal_mark)
    check_options(sources[:1], "data.", train_split=config.train_split)
    check_options(sources[1:], "data.", val_split=config.val_split)

    columns = Columns(config.prompt_key, config.answer_key, config.decimal_mark)
    train_subset = Subset(config.hub_config, config.train_split, TRAIN_SPLITS, "data.train_split")
    val_subset = Subset(config.hub_config, config.val_split, VAL_SPLITS, "data.val_split")
    return (
        source_tasks(train, columns, train_subset),
        None if val is None else source_tasks(val, columns, val_subset),
    )


def hold_out(tasks: Sequence[Task], size: int | None) -> tuple[Sequence[Task], Sequence[Task]]:
    """Split into training and validation tasks, alike for every seed so that runs compare."""
    size = size or max(min(_HELD_OUT, len(tasks) // 4), 1)
    if size >= len(tasks):
        raise ValueError(
            f"holding out {size} of {len(tasks)} tasks for validation leaves none to train on; "
            "lower data.val_size or set data.val"
        )
    order = np.random.default_rng(0).permutation(len(tasks))
    return select(tasks, np.sort(order[size:])), select(tasks, order[:size])
