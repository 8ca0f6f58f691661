"""One entry point for every source of tasks."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlfuse.data._arithmetic import ARITHMETIC, arithmetic_tasks
from rlfuse.data._columns import task_from_row
from rlfuse.data._files import read_rows
from rlfuse.data._task import Task

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Task]


def read_tasks(
    source: Source, *, prompt_key: str | None = None, answer_key: str | None = None
) -> Iterator[Task]:
    """Yield the tasks of a JSONL or Parquet file, of "arithmetic", or of rows given as dicts.

    The prompt and answer columns are found by their usual names unless they are given. A row that
    can't be read raises `ValueError` naming its file and line.
    """
    if isinstance(source, str) and source == ARITHMETIC:
        yield from arithmetic_tasks()
        return
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        label, name, rows = str(path), path.stem, read_rows(path)
    else:
        label, name = "the data set", ""
        rows = ((f"{label}, row {number}", row) for number, row in enumerate(source, start=1))

    first = None
    for origin, row in rows:
        task = row
        if not isinstance(row, Task):
            task = task_from_row(
                row, origin=origin, source=name, prompt_key=prompt_key, answer_key=answer_key
            )
        first = first or task
        if bool(task.answer) != bool(first.answer):
            lacks, has = (first, task) if task.answer else (task, first)
            raise ValueError(f"{lacks.origin}: no answer, though {has.origin} has one")
        yield task
    if first is None:
        raise ValueError(f"{label} has no tasks")
