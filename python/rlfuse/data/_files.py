"""Read a file's rows one at a time, each with the place it came from."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = tuple[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "doesn't exist"
        raise ValueError(f"{path} {problem}; expected a JSONL or Parquet file, or 'arithmetic'")
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1" or path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return _jsonl_rows(path, "utf-16" if utf16 else "utf-8")


def _jsonl_rows(path: Path, encoding: str) -> Iterator[Row]:
    # Bad bytes are kept until their line is known.
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    with path.open(encoding=encoding, errors=errors) as file:
        for number, line in enumerate(file, start=1):
            origin = f"{path}, line {number}"
            text = line.lstrip("\ufeff").strip()  # joined files have byte-order marks inside
            if not text:
                continue
            try:
                text.encode()
                row = json.loads(text)
            except UnicodeEncodeError:
                raise ValueError(f"{origin}: not UTF-8 text; save the file as UTF-8") from None
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{origin}: not JSON ({error.msg}: column {error.colno}); "
                    "a JSONL file has one whole object on each line"
                ) from None
            yield origin, row


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise ImportError("reading Parquet needs pyarrow: install rlfuse[train]") from error
    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", row
    except pa.ArrowException as error:
        raise ValueError(f"{path}: not a readable Parquet file ({error})") from None
