"""A run's training and validation tasks, kept on disk with only their places in memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

import numpy as np

from rlfuse.config import ARITHMETIC, DataSection
from rlfuse.data._sources import (
    TRAIN_SPLITS,
    VAL_SPLITS,
    Source,
    Subset,
    check_options,
    source_tasks,
)
from rlfuse.data._tasks import Columns, Task, prompt_messages

# Enough to see a change, and few enough that long answers on a CPU don't hold up the start.
_HELD_OUT = 32


def load_splits(
    config: DataSection, train_data: Source | None = None, val_data: Source | None = None
) -> tuple[Sequence[Task], Sequence[Task]]:
    """`train_data` and `val_data` replace the sources that `config` names."""
    train, val = _read_splits(config, train_data, val_data)
    source = config.train if train_data is None else train_data
    built_in = isinstance(source, str) and source == ARITHMETIC
    keep = list if built_in or isinstance(source, list | tuple) else _store
    if val is None:
        return hold_out(keep(train), config.val_size)
    val_tasks = _store(islice(val, config.val_size))  # first, as its mistakes are found sooner
    return keep(train), val_tasks


def _read_splits(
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

    columns = Columns(
        config.prompt_key, config.answer_key, config.decimal_mark, config.prompt_template
    )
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


def preview(config: DataSection) -> Iterator[dict[str, Any]]:
    """Yield each task of `config.train`: its prompt as the trainer sends it, and its answer."""
    train, _ = _read_splits(config)
    for task in train:
        prompt = prompt_messages(task, config.system_prompt, config.prompt_template)
        yield {"prompt": prompt, "answer": task.answer}


def select(tasks: Sequence[Task], rows: np.ndarray) -> Sequence[Task]:
    """Return the tasks at `rows`. Stored tasks stay on disk."""
    return tasks[rows] if isinstance(tasks, _StoredTasks) else [tasks[int(i)] for i in rows]


def _store(tasks: Iterable[Task]) -> Sequence[Task]:
    file = _TaskFile(tasks)
    return _StoredTasks(file, np.arange(len(file)))


class _TaskFile:
    """A nameless temporary file, so nothing is left behind and nobody else can write to it.

    It is a copy, so a run doesn't mind what later happens to the user's file.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as the tasks live)
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self._unpicklable: dict[int, Task] = {}  # rows from Python may hold functions
        for index, task in enumerate(tasks):
            try:
                data = pickle.dumps(task)
            except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
                data, self._unpicklable[index] = b"", task
            self._ends.append(self._ends[-1] + self._file.write(data))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def read(self, index: int) -> Task:
        start, end = self._ends[index], self._ends[index + 1]
        if start == end:
            return self._unpicklable[index]
        task: Task = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return task


class _StoredTasks(Sequence[Task]):
    def __init__(self, file: _TaskFile, rows: np.ndarray) -> None:
        self._file, self._rows = file, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Sequence[Task]: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Task | Sequence[Task]:
        if isinstance(index, slice | np.ndarray):
            return _StoredTasks(self._file, self._rows[index])
        return self._file.read(int(self._rows[index]))

    def __iter__(self) -> Iterator[Task]:
        return map(self._file.read, map(int, self._rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)  # another process can't open the file
