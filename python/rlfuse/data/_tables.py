"""The rows of CSV and TSV files, as people and spreadsheets save them. Cells stay text."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from rlfuse.data._tasks import Columns, find_column
from rlfuse.data._text import MAX_ROW, Row, read_lines, too_long

_HEADER_LINES = 50
_SAMPLED_ROWS = 10_000
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_NAME = re.compile(r"(?!\d+$)[^?!]{1,40}")
_SPLIT_NUMBER = re.compile(r"-?\d{1,3},\d{3}(\.\d+)?")
_TYPESET = str.maketrans(
    "\u2212\u00a0\u202f\uff0e\uff0c\uff0d" + "".join(map(chr, range(0xFF10, 0xFF1A))),
    "-__.,-0123456789",  # "_" stands for a space that can only be a thousands separator
)
_NUMBER = {
    mark: re.compile(
        rf"(?P<whole>-?(?:[1-9]\d{{0,2}}(?:[{thousands}_]\d{{3}})+|0|[1-9]\d*))"
        rf"(?:[{decimal}](?P<fraction>\d+))?(?P<exponent>[eE][-+]\d{{1,2}})?",
        re.ASCII,
    )
    for mark, thousands, decimal in (("point", ",", "."), ("comma", ". ", ","))
}
_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!)")
# Not "(3)" or "(1,2)", which are a choice and a point.
_ACCOUNTANTS = re.compile(r"\((\d{1,3}(,\d{3})*\.\d+|\d+\.\d+|\d{2,})\)|\d[\d,.]*-")


@dataclass(frozen=True)
class _TableHeader:
    line: int
    separator: str
    names: list[str]
    prompt: str | None
    answer: str | None


def table_rows(path: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    if (header := _find_header(path, columns)) is None:
        return
    mark = columns.decimal_mark or _decimal_mark(path, header)
    nested = {"reward_model", "extra_info"} | {
        key.partition(".")[0] for key in (*columns.prompts, *columns.answers) if "." in key
    }
    for origin, cells in _records(path, header):
        if not any(cells) or cells == ["```"] or cells == header.names:  # joined files repeat it
            continue
        try:
            row = _row(cells, header)
            _decode_cells(row, header.prompt, nested)
            if header.answer is not None and row[header.answer] is not None:
                row[header.answer] = _plain_answer(row[header.answer], mark)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
        yield origin, row


def _find_header(path: Path, columns: Columns) -> _TableHeader | None:
    """Take the first line that names a prompt and an answer, or else the first with a prompt."""
    lines = list(islice(read_lines(path), _HEADER_LINES))
    if not any(line.strip() for line in lines):
        return None
    separators = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    outer = [key.partition(".")[0] for key in columns.prompts]
    found = []
    for number, line in enumerate(lines, start=1):
        for separator in separators:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [cell.strip() for cell in cells]
                prompt = find_column(names, columns.prompts)
                if prompt or find_column(names, outer):
                    answer = find_column(names, columns.answers)
                    found.append(_TableHeader(number, separator, names, prompt, answer))
    if not found:
        first = next(line.strip() for line in lines if line.strip())
        raise ValueError(
            f"{path}: no header with a column {' or '.join(map(repr, columns.prompts))} in lines "
            f"1 to {len(lines)}; the file begins {first!r:.120}. Name the column with "
            "data.prompt_key"
        )
    plausible = [header for header in found if not _is_a_row(header, lines)]
    if not plausible:
        first = next(line.strip() for line in lines if line.strip())
        raise ValueError(
            f"{path}: the table begins {first!r:.120}, with no column "
            f"{' or '.join(map(repr, columns.prompts))}. Name the column with data.prompt_key, or "
            f"if line {found[0].line} is the header, remove the lines above it"
        )
    header = min(plausible, key=lambda header: (header.answer is None, len(header.names) == 1))
    named = [name.lower() for name in header.names if name]
    if twice := [name for name in named if named.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line}: two columns are named {twice[0]!r}")
    return header


def _is_a_row(header: _TableHeader, lines: list[str]) -> bool:
    """Whether a table has begun above it, so that it only has a cell with a column's name in it."""
    if header.answer and all(_NAME.fullmatch(name) for name in header.names if name):
        return False
    above = lines[: header.line - 1]
    if len(header.names) == 1:  # then titles look like rows
        return len(above) > 1 and all(line.strip() for line in above[-2:])
    for line in above:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=header.separator, skipinitialspace=True), [])
            if len(cells) == len(header.names) and sum(bool(cell.strip()) for cell in cells) > 1:
                return True
    return False


def _decimal_mark(path: Path, header: _TableHeader) -> str | None:
    """Return "point" unless there are signs of a decimal comma and none of a point."""
    if header.answer is None:
        return None
    place = header.names.index(header.answer)
    comma = header.separator == ";"  # what spreadsheets write where the comma is taken
    for _, cells in islice(_records(path, header), _SAMPLED_ROWS):
        marks = _possible_marks(cells[place]) if place < len(cells) else []
        if marks == ["point"]:
            return "point"
        comma = comma or marks == ["comma"]
    return None if comma else "point"


def _records(path: Path, header: _TableHeader) -> Iterator[tuple[str, list[str]]]:
    lines = islice(read_lines(path), header.line, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        origin = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(origin) from None
            raise ValueError(
                f"{origin}: a cell begins with a quote but doesn't end with one ({error}); put "
                'the whole cell in quotes, and write each quote inside it as ""'
            ) from None
        if cells is None:
            return
        if sum(map(len, cells)) > MAX_ROW:
            raise too_long(origin)
        yield origin, [cell.strip() for cell in cells]


def _row(cells: list[str], header: _TableHeader) -> dict[str, Any]:
    width = max(place for place, name in enumerate(header.names, start=1) if name)
    shifted = len(cells) > len(header.names) and any(
        _SPLIT_NUMBER.fullmatch(header.separator.join(pair)) for pair in pairwise(cells)
    )
    if shifted or any(cells[width:]):
        raise ValueError(
            f"{len(cells)} cells under {width} column names; put quotes around a cell with "
            f'{header.separator!r} in it, as in "1{header.separator}000"'
        )
    cells = cells + [""] * (width - len(cells))
    return {name: cell or None for name, cell in zip(header.names, cells, strict=False) if name}


def _decode_cells(row: dict[str, Any], prompt: str | None, nested: set[str]) -> None:
    """Read the cells that hold chat messages or an object, as JSON."""
    for name, cell in row.items():
        if cell is None:
            continue
        if name == prompt and cell.lower().rstrip(":") in ("total", "totals", "grand total"):
            raise ValueError(f"{cell!r} begins a row of totals, which isn't a task; remove it")
        if (name == prompt and _MESSAGES.match(cell)) or (name in nested and cell[0] == "{"):
            try:
                row[name] = json.loads(cell)
            except (ValueError, RecursionError):
                raise ValueError(
                    f"column {name!r} must hold JSON, with double quotes, got {cell!r:.60}"
                ) from None


def _plain_answer(cell: str, mark: str | None) -> str:
    """Return a number as `-1234.5`, and other text, `007` among it, as it is.

    `mark` is the decimal mark, "point" or "comma", or None where the file leaves it open.
    """
    if _ERROR.fullmatch(cell):
        raise ValueError(f"the answer is the spreadsheet error {cell}")
    if _ACCOUNTANTS.fullmatch(cell):
        raise ValueError(f"the answer {cell!r} may be negative; write it with a leading - or bare")
    if mark is not None:
        return _plain(cell, mark) or cell
    point, comma = _plain(cell, "point"), _plain(cell, "comma")
    if comma is not None and comma != point:
        raise ValueError(
            f"the answer {cell!r} is {comma} if the decimal mark is a comma; say which it is "
            "with data.decimal_mark=comma or data.decimal_mark=point"
        )
    return point or cell


def _possible_marks(cell: str) -> list[str]:
    """Return the decimal marks under which `cell` is a number."""
    return [mark for mark in _NUMBER if _plain(cell, mark) is not None]


def _plain(cell: str, mark: str) -> str | None:
    match = None if "_" in cell else _NUMBER[mark].fullmatch(cell.translate(_TYPESET))
    if match is None:
        return None
    whole, fraction = re.sub(r"[^-\d]", "", match["whole"]), match["fraction"] or "0"
    if match["exponent"]:
        number = Decimal(f"{whole}.{fraction}{match['exponent']}")
        whole, _, fraction = f"{number:f}".partition(".")
        fraction = fraction.rstrip("0")
    return f"{whole}.{fraction}" if fraction.strip("0") else whole
