"""Tasks on disk, with only their places in memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from rlfuse.data._task import Task


class _Spool:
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
    def __init__(self, spool: _Spool, rows: np.ndarray) -> None:
        self._spool, self._rows = spool, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Sequence[Task]: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Task | Sequence[Task]:
        if isinstance(index, slice | np.ndarray):
            return _StoredTasks(self._spool, self._rows[index])
        return self._spool.read(int(self._rows[index]))

    def __iter__(self) -> Iterator[Task]:
        return map(self._spool.read, map(int, self._rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)  # another process can't open the file


def store(tasks: Iterable[Task]) -> Sequence[Task]:
    spool = _Spool(tasks)
    return _StoredTasks(spool, np.arange(len(spool)))


def select(tasks: Sequence[Task], rows: np.ndarray) -> Sequence[Task]:
    """Return the tasks at `rows`. Stored tasks stay on disk."""
    return tasks[rows] if isinstance(tasks, _StoredTasks) else [tasks[int(i)] for i in rows]
