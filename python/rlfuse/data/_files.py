"""Read a file's rows one at a time, each with the place it came from. No file is read whole."""

import difflib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rlfuse.config import ARITHMETIC
from rlfuse.data._tables import table_rows
from rlfuse.data._tasks import Columns
from rlfuse.data._text import MAX_ROW, Row, check_text, open_text, read_float, read_lines

_UNREADABLE = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}
_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
_DECODER = json.JSONDecoder(parse_float=read_float)
_CHUNK = 2**16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# The first list of a file such as {"version": 1, "data": [...]}, after any plain values.
_WRAPPER = re.compile(
    r'\{\s*(?:"[^"]*"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)\s*,\s*)*'
    r'"(?:data|rows|tasks|examples|items|questions|problems|train)"\s*:\s*(?=\[\s*\{)'
)
_PROMPT = re.compile(r'"(?:prompt|question|problem)"\s*:', re.IGNORECASE)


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
    return _jsonl_rows(path)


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
            batches = map(_with_short_floats, file.iter_batches(256))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", row
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path}: not a readable Parquet file ({error})") from None


def _with_short_floats(batch: Any) -> Any:
    """Widened directly, a 32-bit 0.1 would be 0.10000000149."""
    for place, column in enumerate(batch.schema):
        if column.type == "float32":
            widened = batch.column(place).cast("string").cast("float64")
            batch = batch.set_column(place, column.name, widened)
    return batch


def _jsonl_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), start=1):
        if not (text := line.strip()):
            continue
        origin = f"{path}, line {number}"
        try:
            row = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{origin}: not JSON ({_cause(error, text, 0)}); a JSONL file has one whole "
                "object on each line, and a table's name ends in .csv or .tsv"
            ) from None
        yield origin, row


def json_rows(path: Path) -> Iterator[Row]:
    """Read a list of objects, such a list inside one object, or objects one after another."""
    with open_text(path) as file:
        reader = _JsonReader(path, file)
        if reader.enter_wrapper():
            yield from reader.items()
            reader.expect("}", "the end of the file's one object, as its list holds the rows")
            reader.expect("", "the end of the file")
        while start := reader.peek():
            yield from reader.items() if start == "[" else [reader.row()]


class _JsonReader:
    """Hands `json` one row at a time, since it has no way to read a list piece by piece."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at = "", 0
        self._line, self._rows = 1, 0

    def enter_wrapper(self) -> bool:
        self.peek()
        match = _WRAPPER.match(self._text, self._at)
        if match is None or _PROMPT.search(match[0]):
            return False
        self._advance(match.end())
        return True

    def items(self) -> Iterator[Row]:
        self.expect("[", "a list")
        while self.peek() != "]":
            yield self.row()
            if self.peek() != "]":
                self.expect(",", "a comma or the list's end")
        self._advance(self._at + 1)

    def row(self) -> Row:
        self._rows += 1
        origin = f"{self._path}, line {self._line}, row {self._rows}"
        while True:
            try:
                row, end = _DECODER.raw_decode(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                self._read_on(error, origin)
        check_text(self._text[self._at : end], origin)
        self._advance(end)
        return origin, row

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read(_CHUNK):
                return ""
        self._advance(match.start())
        return match[0]

    def expect(self, character: str, what: str) -> None:
        if (found := self.peek()) != character:
            got = repr(self._text[self._at : self._at + 20]) if found else "the end of the file"
            raise ValueError(f"{self._path}, line {self._line}: expected {what}, got {got}")
        self._advance(self._at + len(character))

    def _read_on(self, error: Exception, origin: str) -> None:
        """Read more if the row may only be cut off by the end of what was read; else raise."""
        held = len(self._text) - self._at
        line = self._line
        if isinstance(error, json.JSONDecodeError):
            # A cut inside "-Infinity" or an escape is reported at its start.
            if error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16:
                check_text(self._text[self._at :], origin)
                if self._read(min(max(held, _CHUNK), MAX_ROW + 1 - held)):
                    return
            line += self._text.count("\n", self._at, error.pos)
        cause = _cause(error, self._text, self._at)
        raise ValueError(f"{self._path}, line {line}, row {self._rows}: not JSON ({cause})")

    def _read(self, size: int) -> bool:
        if more := self._file.read(size):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to


def _cause(error: Any, text: str, start: int) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return "a number has thousands of digits; write it as text"
    if text.startswith("```", start):
        return "a Markdown code fence; remove it"
    if text.startswith(("//", "/*", "#"), error.pos):
        return "a comment; remove it"
    found = text[error.pos : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"
