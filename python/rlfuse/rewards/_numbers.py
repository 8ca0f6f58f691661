"""Find numbers as models and data sets write them, and read the plain ones exactly."""

import re
import unicodedata
from fractions import Fraction
from typing import Any

_MAX_LENGTH = 1000  # Python refuses to read integers of several thousand digits

_CJK = "\u0e00-\u0e7f\u2e80-\u9fff\uac00-\ud7af"  # and Thai: no space sets their words off
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d", "-"),
        **dict.fromkeys("\xa2\xa3\xa5\u0e3f\u20a9\u20aa\u20ab\u20ac\u20b1\u20b9\u20ba\u20bd", ""),
        **dict.fromkeys("\uff04\uffe1\uffe5\uffe6", ""),
        **{chr(code): chr(code - 0xFEE0) for code in (0xFF05, *range(0xFF0E, 0xFF1A))},
        **{
            fraction: r"\frac{{{}}}{{{}}}".format(
                *unicodedata.normalize("NFKC", fraction).split("\u2044")
            )
            for fraction in map(chr, (*range(0xBC, 0xBF), *range(0x2150, 0x215F)))
        },
        "\u2044": "/",
        "\xd7": r"\times ",
        "\u03c0": r"\pi ",
        "\xb0": r"^\circ ",
    }
)
_SUPERSCRIPTS = "\u207b\u2070\xb9\xb2\xb3\u2074\u2075\u2076\u2077\u2078\u2079"
_LOWERED = str.maketrans(_SUPERSCRIPTS, "-0123456789")
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*+)\}"
_WHOLE = r"\d|\{\s*\d+(?:,\d{3})*\s*\}"
_SPACED_THOUSANDS = re.compile(r"(?<=\d) (?=\d{3}(?![\d/]))")


def _rules(*rules: tuple[str, Any]) -> list[tuple[re.Pattern[str], Any]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_TYPESETTING = _rules(
    (f"[{_SUPERSCRIPTS}]+", lambda run: f"^{{{run[0].translate(_LOWERED)}}}"),
    (r"\u221a(?:([\d.]*\d)|\(([^()]*+)\))", r"\\sqrt{\1\2}"),
    (r"(?:(?<=\d)\*)?(?<![\\a-zA-Z])sqrt\(([^()]*+)\)", r"\\sqrt{\1}"),
    (r"\{([,.])\}", r"\1"),
    (
        r"(?:,\\! *|\\[,;! ]|[~_'\u2019\xa0\u2009\u202f])(?=\d{3}(?!\d))",
        lambda gap: _thousands(gap),
    ),
    (r"\\(?:left|right|displaystyle|q?quad)(?![a-z])|\\[$!]|\*\*(?<!\d\*\*)|\*\*(?!\d)", ""),
    (r"\\\\|\\[,;: ]|~", lambda space: space[0] if space[0] == "\\\\" else " "),
    (r"\\(?:[dtcs]|nice)(frac|binom)", r"\\\1"),
    (r"(?<![^{$(=])( ?-?)([\d.]++) ?\\over ?([\d.]*\d)(?= ?(?:[}$]|\\\)|\Z))", r"\1\\frac{\2}{\3}"),
    (r"(?<![\d.])(\d{0,20}\.\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}", lambda x: _repeating(x)),
    (r"\\varnothing|\u2205", r"\\emptyset"),
    (r"\\([lgn]e)(?:q(?:slant)?)?(?![a-z])", r"\\\1q"),
    (r"-(?:[A-Z]{0,2}\$|USD|EUR|GBP|Rs\.?) ?(?=\.?\d)", "-"),
    (r"(?:\u8d1f|\u96f6\u4e0b|[Nn]egative |(?<=\bis )minus )(?=\d)", "-"),
    (rf"([{_CJK}\uff1a\uff0c])(?=-?\d)", r"\1 "),
)
_NUMBER_FORMS = _rules(
    (rf"-{_TEXT}", r"-\1"),
    (_TEXT, r" \1"),
    (r"\^\s*(?:\\circ|\{\\circ\})(?:\s*[CF]\b)?|\\(?=%)", ""),
    (rf"\\frac\s*({_WHOLE})\s*({_WHOLE})(?!\d)", lambda parts: _slashed(parts)),
    (r"\\frac\{ *([a-zA-Z]+) *\}\{ *([a-zA-Z]+(?:\^\d)?) *\}", r" \1/\2"),  # a unit
    (r"(\d) {0,3}(?:\\times|\\cdot|[x*\xb7]) {0,3}10\^[{(]?([-+]?\d{1,3})(?!\d)[})]?", r"\1e\2"),
    (r"([=({$] ?-) (?=[\d\\])", r"\1"),
    (r"(?<=\d) / (?=\d)", "/"),
    (r"-\( ?([\d./]++) ?\)(?!\^)", r"-\1"),
    (r"(\\(?!pi)[a-zA-Z]++)-", r"\1 -"),
)

_NUMBER = r"""
    (?:(?P<whole>\d++)[ ]{1,2}(?=\d++/\d))?
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)
    (?:(?P<exponent>[eE][-+]?\d{1,3})(?!\d)|/(?P<divisor>\d++)(?![.,]?\d))?
"""
_MINUS = r"(?P<minus>(?<![\w)}%])-)?"  # not the dash of "3-5"
_PLAIN = re.compile(_MINUS + _NUMBER, re.VERBOSE)
_GROUP = r"\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}"
_FACTOR = rf"\\(?:(?:frac|binom)\s*(?:{_GROUP}|\d)|sqrt(?:\[\d+\])?)\s*(?:{_GROUP}|\d)"
_POWER = rf"\^(?:{_GROUP}|-?\d+|\(-?\d+\))"
_TERM = re.compile(
    rf"""
    (?=[-\d.\\^_])(?:
        (?P<term>{_MINUS}(?:{_NUMBER}|{_FACTOR})(?:[ ]?(?:{_FACTOR}|\\pi\b)|\)?{_POWER})*+)
        | {_POWER} | (?<=[a-zA-Z}}])_(?:{_GROUP}|\d+)       # of a unit or a variable
    )""",
    re.VERBOSE,
)
_UNIT = re.compile(
    rf"""
    \s*(?:%\s*)?(?:
        (?<=\s)\((?:[^\d\-+=()\\]|\d+-\w\w)[^+=()]*\)       # 9 (apples)
        | (?!(?:hundred|thousand|[a-z]+illion|dozen|and|sqrt|sin|cos|tan|log|exp)(?:s\b|[^a-z]|$))
          (?![\u5341\u767e\u5343\u4e07\u4ebf])              # nor their Chinese
          (?:(?<=\s)(?:[^\W\d]{{3}}|[mgshlL]\b)|(?:[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|yd|sq)\b
             |[{_CJK}])
          (?:[^\W\d]|[\s./'-]|\^\{{?[23]\}}?)*+
    )?[.\u3002]?""",
    re.VERBOSE,
)
# Beside a lone number in a box, these show that it is only part of an expression.
_ALGEBRA = re.compile(r"[-+*<>!|\\]|#\s?[a-fijknp-rt-z]\b|\b[a-z]\s?/?#|#\s?/[a-z]\b|#_")
_MARK = re.compile(
    r"(?<!#)####(?!#)(?:\s*+(?i:(?:the |final )*answer(?: is)?:?))?[\s$]*+(?:\\\(\s*)?"
)
_HEADING = re.compile(r"(?:[.):][ \t]*\S|[ \t]+(?:- )?[A-Z][a-z]|(?:st|nd|rd|th) ).*\n\s*\S")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES |= {"\u4e07\u4ebf": 12, "\u4e07": 4, "\u4ebf": 8}
_SCALED = re.compile(rf"(?<=\d)[ $\\]{{0,3}}(?:text\{{ ?)?({'|'.join(_SCALES)})(?![a-z\d])")


def tidy(text: str) -> str:
    """Undo typesetting that changes no value: `12{,}400`, `-\\$40`, Unicode signs and digits."""
    return _rewrite(text if text.isascii() else text.translate(_CHARACTERS), _TYPESETTING)


def unwrap_text(text: str) -> str:
    return re.sub(_TEXT, r" \1", text)


def readings(text: str) -> list[str]:
    """`2 million` is 2000000, and also 2, as the question may have asked for millions."""

    def scaled(match: re.Match[str]) -> str:
        return f"e{_SCALES[match[1]]}" + (r"\text{" if "{" in match[0] else "")

    return list(dict.fromkeys([text, _SCALED.sub(scaled, text)]))


def parse_number(text: str) -> Fraction | None:
    """Return the number that `text` is: `-1,200.5`, `$3`, `2/3`, `\\frac{1}{2}`, `9 (apples)`."""
    if match := _PLAIN.fullmatch(text):
        return _value(match)
    text = text.strip()
    is_latex = text.rstrip(".").endswith(("$", "\\)", "\\]")) and not re.search(_TEXT, text)
    flat = re.sub(r"\$|\\[()\[\]]", "", _flatten(text)).strip().removeprefix("+")
    flat = _SPACED_THOUSANDS.sub(",", flat)
    if (match := _PLAIN.match(flat)) is None:
        return None
    rest = flat[match.end() :]
    ends = not rest.strip("%. ") or (not is_latex and _UNIT.fullmatch(rest))  # not `$5 m$`
    return _value(match) if ends else None


def terms(text: str) -> list[str]:
    """Return each number in `text`, whole: `-3`, `1/2`, and also `2\\sqrt{2}` or `2^{10}`."""
    return [match["term"] for match in _TERM.finditer(_flatten(text)) if match["term"]]


def lone_term(text: str) -> str | None:
    """Return the number in a box that holds one, perhaps with `x =`, words or a unit."""
    text = re.split(r"=|\\approx", _flatten(text))[-1].strip()
    text = re.sub(r"^(?:(-) |\+)", r"\1", _SPACED_THOUSANDS.sub(",", text))
    found = [match for match in _TERM.finditer(text) if match["term"]]
    if len(found) != 1:
        return None
    around = f"{text[: found[0].start()]}#{text[found[0].end() :]}"
    around = re.sub(r"(?<=[a-z]{2})-|-(?=[a-z]{2})|\^\{-\d\}|\\(?:cdot|mu|Omega)", "", around)
    return None if _ALGEBRA.search(around) else found[0]["term"]


def marked_term(text: str) -> str | None:
    """Return the number after GSM8K's last `####`, "" if the text ends there, or None.

    A Markdown heading, such as `#### Step 2` or `#### 2. Add them`, is no mark.
    """
    if "####" not in text:
        return None
    text = _flatten(text)
    for mark in reversed(list(_MARK.finditer(text))):
        if mark.end() == len(text) and not _MARK.search(text, 0, mark.start()):
            return ""
        match = _TERM.match(text, mark.end())
        if not match or not match["term"]:
            continue
        rest = text[match.end() : match.end() + 300]
        begins_working = "\n" in mark[0] and re.match(r".*\d", rest)
        if not begins_working and not _HEADING.match(rest):
            return match["term"]
    return None


def _flatten(text: str) -> str:
    return _rewrite(tidy(text), _NUMBER_FORMS)


def _rewrite(text: str, rules: list[tuple[re.Pattern[str], Any]]) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _thousands(gap: re.Match[str]) -> str:
    return "," if gap.string[gap.start() - 1 : gap.start()].isdigit() else gap[0]


def _repeating(decimal: re.Match[str]) -> str:
    """`0.1\\overline{6}` becomes `\\frac{1}{6}`."""
    start, period = decimal.groups()
    shift = 10 ** len(start.partition(".")[2])
    value = Fraction(f"0{start}0") + Fraction(int(period), (10 ** len(period) - 1) * shift)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _slashed(parts: re.Match[str]) -> str:
    """`2\\frac{1}{2}` becomes `2 1/2`."""
    before = parts.string[parts.start() - 1 : parts.start()]
    fraction = "/".join(part.strip("{ }").replace(",", "") for part in parts.groups())
    return f"{{{fraction}}}" if before == "^" else " " * before.isalnum() + fraction


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_LENGTH or (divisor := int(match["divisor"] or 1)) == 0:
        return None
    value = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")) / divisor
    if match["whole"] and value < 1:
        value += int(match["whole"])
    return -value if match["minus"] else value
