"""Build a checked `Config` from YAML, dicts and `key=value` words."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, cast, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlfuse.train._kinds import schema_for
from rlfuse.train._language._config import Config

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

_TYPES = {
    f"{section.name}.{key.name}": key.type
    for section in fields(Config)
    for key in fields(cast(Any, section.type))
}
_KWARGS = "reward.kwargs"


def read_settings(source: ConfigSource, words: Sequence[str] = ()) -> dict[str, Any]:
    """Return the settings of a YAML file or a dict, then of `key=value` words, by dotted key."""
    if isinstance(source, str | os.PathLike):
        source = _read_yaml(Path(source))
    elif not isinstance(source, Mapping | None):
        raise TypeError(f"config must be a YAML file's path or a dict, got {type(source).__name__}")
    return dict([*_flatten(source or {}), *map(_parse_word, words)])


def build_config(settings: Mapping[str, Any]) -> Any:
    schema = schema_for(settings)
    tree = OmegaConf.structured(schema)
    known = {
        f"{s.name}.{k.name}": k.type for s in fields(schema) for k in fields(cast(Any, s.type))
    }
    tables = tuple(f"{key}." for key, kind in known.items() if get_origin(kind) is dict)
    for key, value in settings.items():
        if key not in known and not key.startswith(tables):
            raise ValueError(f"unknown key {key}; {_suggestion(key)}")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key == "rollout.stop" and isinstance(value, str):
            value = [value]
        try:
            OmegaConf.update(tree, key, value)
        except (OmegaConfBaseException, ValueError) as error:
            raise ValueError(f"{key} can't be {value!r}: {_first_line(error)}") from None
    try:
        config = cast(Any, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key}: {_first_line(error)}") from None
    for section in fields(config):
        try:
            _resolve(getattr(config, section.name))
        except ValueError as error:
            raise ValueError(f"{section.name}.{error}") from None
    if hasattr(config, "resolve"):  # for rules across sections
        config.resolve()
    return config


def _resolve(section: Any) -> None:
    for key in fields(section):
        value, allowed = getattr(section, key.name), key.metadata["allowed"]
        if value is not None and allowed and not allowed.allows(value):
            raise ValueError(f"{key.name} must be {allowed.expected}, got {value!r}")
    if hasattr(section, "resolve"):
        section.resolve()


def _read_yaml(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise ValueError(f"the config file {path} doesn't exist")
    try:
        content = OmegaConf.to_container(OmegaConf.load(path))
    except Exception as error:  # YAML, OmegaConf and the codec each have their own
        hint = (
            f". For data, write data.train={path}" if path.suffix not in (".yaml", ".yml") else ""
        )
        raise ValueError(f"{path} isn't a YAML config: {error}{hint}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold keys and values, not a list")
    return cast(dict[str, Any], content)


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _TYPES and not key.startswith(_KWARGS):
            yield from _flatten(value, f"{key}.")
        elif value is not None or key not in Config.__annotations__:  # not an empty section
            yield key, value


def _parse_word(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals:
        raise ValueError(f"expected key=value, got {word!r}")
    # YAML would read a folder named 007 as a number, and the stop text "Question:" as a dict.
    is_text = _TYPES.get(key) in (str, str | None) and text != "null"
    if is_text or (key == "rollout.stop" and not (text.startswith("[") and text.endswith("]"))):
        return key, text
    try:
        parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except Exception as error:  # YAML and OmegaConf each have their own
        raise ValueError(f"{key} can't be {text!r}: {_first_line(error)}") from None
    return key, cast(dict[str, Any], parsed)["value"]


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    same_name = [known for known in _TYPES if known.endswith(f".{name}")]
    nearest = same_name or difflib.get_close_matches(key, _TYPES, n=1, cutoff=0.75)
    if nearest and key not in Config.__annotations__:
        return f"did you mean {' or '.join(nearest)}?"
    siblings = [known for known in _TYPES if known.startswith(f"{section or name}.")]
    return f"the keys are {', '.join(siblings or _TYPES)}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
