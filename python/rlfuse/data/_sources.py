"""One entry point for every source of tasks."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlfuse.data._arithmetic import ARITHMETIC, arithmetic_tasks
from rlfuse.data._columns import Columns, is_episode, task_from_row
from rlfuse.data._files import is_table, read_rows
from rlfuse.data._hub import TRAIN_SPLITS, Subset, dataset_name, dataset_rows
from rlfuse.data._task import Task
from rlfuse.data._text import Row

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Task]


def read_tasks(
    source: Source,
    *,
    prompt_key: str | None = None,
    answer_key: str | None = None,
    decimal_mark: str | None = None,
    hub_config: str | None = None,
    split: str | None = None,
) -> Iterator[Task]:
    """Yield the tasks of a file, a hub name, a data set's folder, "arithmetic", or rows as dicts.

    A file is JSONL, JSON, CSV, TSV or Parquet. The prompt and answer columns are found by their
    usual names unless they are given. `decimal_mark` ("point" or "comma") is for CSV and TSV, and
    `hub_config` and `split` are for hub names and folders. A row that can't be read raises
    `ValueError` naming its file and line.
    """
    if decimal_mark not in (None, "point", "comma"):
        raise ValueError(f"decimal_mark must be point or comma, got {decimal_mark!r}")
    check_options([source], "", decimal_mark=decimal_mark, hub_config=hub_config, split=split)
    columns = Columns(prompt_key, answer_key, decimal_mark)
    yield from source_tasks(source, columns, Subset(hub_config, split, TRAIN_SPLITS, "split"))


def check_options(sources: Sequence[Source], prefix: str, **options: str | None) -> None:
    """Raise if an option is set that none of `sources` would use."""
    named = [
        one for source in sources for one in _each(source) if isinstance(one, str | os.PathLike)
    ]
    for name, value in options.items():
        if value is None:
            continue
        if name == "decimal_mark":
            if not any(is_table(Path(source)) for source in named):
                raise ValueError(f"{prefix}{name} is for CSV and TSV files only")
        elif not any(map(dataset_name, named)):
            raise ValueError(f"{prefix}{name} is for hub names and data set folders only")


def source_tasks(source: Source, columns: Columns, subset: Subset) -> Iterator[Task]:
    for one in _each(source):
        yield from _tasks(one, columns, subset)


def _each(source: Source) -> Sequence[Source]:
    """Split "a.jsonl,b.csv", unless that is a file's own name."""
    if not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        return [source]
    return [name.strip() for name in source.split(",") if name.strip()] or [source]


def _tasks(source: Source, columns: Columns, subset: Subset) -> Iterator[Task]:
    if isinstance(source, str) and source == ARITHMETIC:
        yield from arithmetic_tasks()
        return
    label, name, rows = _open(source, columns, subset)
    first = None
    for origin, row in rows:
        is_task = isinstance(row, Task)
        task = row if is_task else task_from_row(row, columns, origin=origin, source=name)
        first = first or task
        if bool(task.answer) != bool(first.answer) and (is_task or not is_episode(row)):
            lacks, has = (first, task) if task.answer else (task, first)
            raise ValueError(f"{lacks.origin}: no answer, though {has.origin} has one")
        yield task
    if first is None:
        raise ValueError(f"{label} has no tasks")


def _open(source: Source, columns: Columns, subset: Subset) -> tuple[str, str, Iterator[Row]]:
    """Return the source's name for messages, its name as a `data_source`, and its rows."""
    if not isinstance(source, str | os.PathLike):
        rows = ((f"the data set, row {number}", row) for number, row in enumerate(source, start=1))
        return "the data set", "", rows
    if name := dataset_name(source):
        short = Path(name).resolve().name if os.path.isdir(name) else name
        return name, short, dataset_rows(name, subset)
    path = Path(source).expanduser()
    return str(path), path.stem, read_rows(path, columns)
