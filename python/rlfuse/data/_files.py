"""Read a file's rows one at a time, each with the place it came from."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rlfuse.config import ARITHMETIC
from rlfuse.data._columns import Columns
from rlfuse.data._json import json_rows, jsonl_rows
from rlfuse.data._tables import table_rows
from rlfuse.data._text import Row, open_text

_UNREADABLE = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}
_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".tab")


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    if not os.path.isfile(path):
        raise _absent(path)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1" or path.suffix.lower() == ".parquet":
        yield from _parquet_rows(path)
        return
    for magic, what in _UNREADABLE.items():
        if start.startswith(magic):
            raise ValueError(f"{path} is {what}")
    try:
        yield from _text_rows(path, columns)
    except UnicodeError as error:
        raise ValueError(f"{path}: damaged text ({error}); save the file as UTF-8") from None


def _text_rows(path: Path, columns: Columns) -> Iterator[Row]:
    with open_text(path) as file:
        start = file.read(4096)
    objects = _OBJECTS.match(start)
    if is_table(path) and not objects:
        return table_rows(path, columns)
    if path.suffix.lower() == ".json" or (objects and (objects[1] or "\n" in objects[0].strip())):
        return json_rows(path)
    return jsonl_rows(path)


def _absent(path: Path) -> ValueError:
    if os.path.exists(path):
        return ValueError(f"{path} isn't a regular file; save what it gives to one")
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    if near := difflib.get_close_matches(path.name, [*beside, ARITHMETIC], n=1, cutoff=0.8):
        meant = near[0] if near[0] == ARITHMETIC else path.with_name(near[0])
        return ValueError(f"{path} doesn't exist; did you mean {meant}?")
    return ValueError(
        f"{path} doesn't exist; expected a JSONL, JSON, CSV, TSV or Parquet file, a hub name "
        f"(owner/name, or hf:owner/name), or '{ARITHMETIC}'"
    )


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise ImportError("reading Parquet needs pyarrow: install rlfuse[train]") from error
    try:
        # Without a buffer size, pyarrow reads a row group's whole columns at once.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", row
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path}: not a readable Parquet file ({error})") from None
