"""Undo what a spreadsheet does to a number in the answer's cell."""

import re
from decimal import Decimal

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


def plain_answer(cell: str, mark: str | None) -> str:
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


def possible_marks(cell: str) -> list[str]:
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
