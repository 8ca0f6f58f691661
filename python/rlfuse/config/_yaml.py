"""Read and write values as YAML, and resolve their references, while text stays as it was typed.

YAML takes `007` for a number and `Yes` for true, and OmegaConf every `${` for a reference and `???`
for a missing value. The libraries are imported late, as the sections don't need the `train` extra.
"""

import io
import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_origin

from rlfuse.config._keys import Schema

MAX_FILE_BYTES = 1 << 20
TEXT_TYPES = (str, list[str])

_MARK = f"x{uuid.uuid4().hex}"  # no text holds it; it hides syntax from OmegaConf
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{(?=(oc\.[\w.]+:)|\s*([\w.\[\]-]+)\s*\}|)")
# These keys have always read `\${` as `${`, whatever follows it.
_ALWAYS_ESCAPED = re.compile(
    r"(model\.path|data\.(train|val|prompt_key|answer_key)|reward\.(name|kwargs)|rollout\.stop"
    r"|run\.dir)(\.|$)"
)
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*\'"""
_ITEM = re.compile(rf"\s*(?:({_QUOTED})\s*|([^,]*))(?:,|\Z)", re.DOTALL)
# LaTeX, or a regular expression's \b, that a double-quoted text would take for a control character.
_MISREAD_ESCAPE = re.compile(
    r"(?<!\\)(?:\\\\)*(\\(?:[abefv]|t(?:ext|imes|heta|frac|ilde|riangle|(?:an|au|o)\b)"
    r"|r(?:ight|angle|floor|ceil|(?:ho|m)\b))[A-Za-z]*)"
)
_FREE_TEXT = ("prompt", "prompt_template", "pattern")  # how the keys of such values end
_ANSWER_MARK = re.compile(r": +(?:[^\s'\"|>#][^#\n]* )?###")


def read_file(path: Path, *, check_escapes: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the file's content as YAML reads it, and again with every value as text."""
    import yaml

    if not path.is_file():
        raise ValueError(f"the config file {path} doesn't exist")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        if check_escapes:
            _check_escapes(text)
            _check_comments(text)
        content = _load(text)
    except Exception as error:  # YAML, OmegaConf and the codec each have their own
        is_yaml = path.suffix in (".yaml", ".yml")
        hint = "" if is_yaml else f". For data, write data.train={path}"
        cause = re.sub('"<(file|unicode string)>"', lambda _: str(path), _reveal(str(error)))
        raise ValueError(f"{path} isn't a YAML config: {cause}{hint}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold keys and values, not a list")

    class TextLoader(yaml.SafeLoader):
        pass

    for kind in ("bool", "int", "float", "timestamp", "value"):
        TextLoader.add_constructor(f"tag:yaml.org,2002:{kind}", TextLoader.construct_scalar)
    return content, yaml.load(text, TextLoader) or {}


def read_word(key: str, text: str, kind: Any) -> Any:
    """Read the right side of `key=value`. `kind` is the key's type, `Any` inside a dict."""
    is_bracketed = text.strip()[:1] + text.strip()[-1:] in ("[]", "{}")
    try:
        if kind in TEXT_TYPES and text != "null":
            is_list = get_origin(kind) is list and text.startswith("[") and text.endswith("]")
            return _split(text[1:-1]) if is_list else text
        is_plain = not is_bracketed and not re.fullmatch(_QUOTED, text.strip(), re.DOTALL)
        if kind is Any and is_plain and not re.fullmatch(r"\s*[\w.+~-]*\s*", text):
            return text  # no number, and a command line has no comments, anchors or blocks
        return _value(text)
    except Exception as error:  # YAML and OmegaConf each have their own
        raise ValueError(f"{key} can't be {text!r}: {_first_line(error)}") from None


def _split(text: str) -> list[str]:
    """In a YAML list, `Question:` would be a dict and `{port}` another."""
    items = _ITEM.findall(text)
    if unclosed := [plain for _, plain in items if plain.startswith(("'", '"'))]:
        raise ValueError(f"the quotes of {unclosed[0]} don't enclose it")
    return [
        _value(quoted) if quoted else plain.strip()
        for quoted, plain in items
        if quoted or plain.strip()
    ]


def _value(text: str) -> Any:
    from omegaconf import OmegaConf

    _check_escapes(text)
    parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={_hide_all(text)}"]))
    return _reveal(parsed["value"])


def _load(text: str) -> Any:
    """OmegaConf's reader takes `1e-5` for a number, and refuses a key that comes twice."""
    from omegaconf import OmegaConf

    return _reveal(OmegaConf.to_container(OmegaConf.load(io.StringIO(_hide_all(text)))))


def _check_escapes(text: str) -> None:
    import yaml

    advice = "put the text in single quotes, where a backslash is a backslash"
    try:
        quoted = [token for token in yaml.scan(text) if getattr(token, "style", None) == '"']
    except yaml.MarkedYAMLError as error:
        if "escape" not in str(error.problem):
            raise
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}; {advice}") from None
    for token in quoted:
        if match := _MISREAD_ESCAPE.search(text, token.start_mark.index, token.end_mark.index):
            raise ValueError(
                f"line {token.start_mark.line + 1}: between double quotes, {match[1][:2]} of "
                f"{match[1]} is the escape of a control character; {advice}"
            )


def _check_comments(text: str) -> None:
    """YAML would cut a prompt short at the `####` that marks an answer."""
    import yaml

    for token in yaml.scan(text):
        is_text = isinstance(token, yaml.ScalarToken) and token.value.endswith(_FREE_TEXT)
        if is_text and _ANSWER_MARK.match(text, token.end_mark.index):
            raise ValueError(
                f"line {token.start_mark.line + 1}: # begins a comment, which would cut "
                f"{token.value} short; put the text in single quotes"
            )


def write(values: Mapping[str, Any], schema: Schema) -> str:
    """Write values by dotted key so that they read back the same."""
    import yaml

    class Dumper(yaml.SafeDumper):
        # Other control characters go by number, so that `_check_escapes` passes them.
        ESCAPE_REPLACEMENTS = {"\n": "n", '"': '"', "\\": "\\"}  # noqa: RUF012

    def represent_text(dumper: Dumper, text: str) -> yaml.ScalarNode:
        """Quote all but words and paths: OmegaConf reads more as numbers than PyYAML does."""
        plain = re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')

    Dumper.add_representer(str, represent_text)
    tree = _nest({key: _escape(value, key, schema) for key, value in values.items()})
    return str(
        yaml.dump(tree, None, Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    )


def resolve_references(settings: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """Return the value of each key that the settings set, whole or an entry at a time."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    tree = OmegaConf.create(_nest({name: key.default for name, key in schema.keys.items()}))
    for key, value in settings.items():
        try:
            OmegaConf.update(tree, key, _hide(value, key, schema))
        except (OmegaConfBaseException, ValueError) as error:
            raise ValueError(f"{key} can't be {value!r}: {_first_line(error)}") from None
    try:
        resolved: Any = _reveal(OmegaConf.to_container(tree, resolve=True))
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key}: {_first_line(error)}") from None
    paths = [key.split(".")[:2] for key in settings]
    return {f"{section}.{name}": resolved[section][name] for section, name in paths}


def _nest(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    tree: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        tree.setdefault(section, {})[name] = value
    return tree


def _hide(value: Any, key: str, schema: Schema) -> Any:
    """Hide all in `key`'s value but references to keys and calls of OmegaConf's resolvers."""

    def opening(match: re.Match[str]) -> str:
        return match[0] if _is_syntax(match, key, schema) else f"{match[1]}${_MARK}{{"

    return _map(value, lambda text: _OPENING.sub(opening, text).replace("???", f"?{_MARK}??"))


def _reveal(value: Any) -> Any:
    return _map(value, lambda text: text.replace(_MARK, ""), keys_too=True)


def _escape(value: Any, key: str, schema: Schema) -> Any:
    """Return what to set `key` to, for it to come out as `value`."""

    def opening(match: re.Match[str]) -> str:
        is_syntax = _is_syntax(match, key, schema) or _ALWAYS_ESCAPED.match(key)
        return f"{match[1] * 2}\\${{" if is_syntax else match[0]

    return _map(value, lambda text: _OPENING.sub(opening, text))


def _is_syntax(match: re.Match[str], key: str, schema: Schema) -> bool:
    backslashes, resolver, name = match.groups()
    if resolver or (len(backslashes) % 2 and _ALWAYS_ESCAPED.match(key)):
        return True
    if not name:
        return False
    if name.startswith("."):  # relative to a place that may be inside the value
        return bool(name.strip("."))
    name = name.replace("[", ".").replace("]", "")
    return any(f"{name}.".startswith(f"{known}.") for known in schema.keys)


def _hide_all(text: str) -> str:
    return text.replace("${", f"${_MARK}{{")


def _map(value: Any, change: Callable[[str], str], keys_too: bool = False) -> Any:
    if isinstance(value, str | os.PathLike):
        return change(os.fspath(value))
    if isinstance(value, list | tuple):
        return [_map(item, change, keys_too) for item in value]
    if isinstance(value, dict):
        return {
            _map(name, change) if keys_too else name: _map(item, change, keys_too)
            for name, item in value.items()
        }
    return value


def _first_line(error: Exception) -> str:
    return str(_reveal(str(error))).partition("\n")[0]
