"""Read a text file in pieces of bounded size, whatever its line ends and byte-order mark."""

import codecs
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

Row = tuple[str, Any]  # the place that it came from, and its columns

MAX_ROW = 16 * 2**20  # characters

_WIDE = (  # UTF-32's little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class WrittenFloat(float):
    """A JSON number that a float can't hold, with its text. A copy is a plain float."""

    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def read_float(text: str) -> float:
    value = float(text)
    if len(text) < 16 and 0 < abs(value) < math.inf:
        return value
    digits = text.lower().partition("e")[0].replace(".", "").strip("-0")
    if not digits or (len(digits) <= 17 and 0 < abs(value) < math.inf):  # as floats are printed
        return value
    written = WrittenFloat(value)
    written.text = text
    return written


def open_text(path: Path) -> TextIO:
    """Bytes that aren't UTF-8 are kept, for `check_text` to report once their line is known."""
    with path.open("rb") as file:
        start = file.read(4)
    for marks, encoding in _WIDE:
        if start.startswith(marks):
            return path.open(encoding=encoding)
    if 0 in start:
        raise ValueError(f"{path}, line 1: not UTF-8 text; save the file as UTF-8")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 2), ""), start=1):
            check_text(line.removesuffix("\n"), f"{path}, line {number}")
            yield line.lstrip("\ufeff")  # joined files have byte-order marks inside


def check_text(text: str, origin: str) -> None:
    if len(text) > MAX_ROW:
        raise too_long(origin)
    if not is_unicode(text):
        raise ValueError(f"{origin}: not UTF-8 text; save the file as UTF-8")


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def too_long(origin: str) -> ValueError:
    return ValueError(f"{origin}: the row is longer than the limit of {MAX_ROW:,} characters")
