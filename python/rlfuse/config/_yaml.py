"""Read and write settings as YAML, keeping text out of OmegaConf's interpolation.

OmegaConf takes every `${` for a reference and `???` for a missing value. A mark that no text holds
hides them on the way in, and is removed on the way out.
"""

import io
import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from rlfuse.config._schema import Schema

MAX_FILE_BYTES = 1 << 20

_MARK = f"x{uuid.uuid4().hex}"
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{(?=(oc\.[\w.]+:)|\s*([\w.\[\]-]+)\s*\}|)")
# These keys have always read `\${` as `${`, whatever follows it.
_ALWAYS_ESCAPED = re.compile(
    r"(model\.path|data\.(train|val|prompt_key|answer_key)|reward\.(name|kwargs)|rollout\.stop"
    r"|run\.dir)(\.|$)"
)


def read_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise ValueError(f"the config file {path} doesn't exist")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        text = _hide_all(path.read_text(encoding="utf-8-sig"))
        content = reveal(OmegaConf.to_container(OmegaConf.load(io.StringIO(text))))
    except Exception as error:  # YAML, OmegaConf and the codec each have their own
        is_yaml = path.suffix in (".yaml", ".yml")
        hint = "" if is_yaml else f". For data, write data.train={path}"
        cause = reveal(str(error)).replace('"<file>"', str(path))
        raise ValueError(f"{path} isn't a YAML config: {cause}{hint}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold keys and values, not a list")
    return cast(dict[str, Any], content)


def read_value(text: str) -> Any:
    parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={_hide_all(text)}"]))
    return reveal(cast(dict[str, Any], parsed)["value"])


def write(tree: Mapping[str, Any]) -> str:
    return str(yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_WIDE))


def hide(value: Any, key: str, schema: Schema) -> Any:
    """Hide all in `key`'s value but references to keys and calls of OmegaConf's resolvers."""

    def opening(match: re.Match[str]) -> str:
        return match[0] if _is_syntax(match, key, schema) else f"{match[1]}${_MARK}{{"

    return _map(value, lambda text: _OPENING.sub(opening, text).replace("???", f"?{_MARK}??"))


def reveal(value: Any) -> Any:
    return _map(value, lambda text: text.replace(_MARK, ""), keys_too=True)


def escape(value: Any, key: str, schema: Schema) -> Any:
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


_WIDE = sys.maxsize


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote all but words and paths: OmegaConf reads more as numbers than PyYAML does."""
        plain = re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
