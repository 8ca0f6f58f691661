"""Build a checked config from YAML, dicts and `key=value` words."""

import difflib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import reduce
from pathlib import Path
from typing import Any, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlfuse.config import _yaml
from rlfuse.config._aliases import _translate
from rlfuse.config._aliases._table import TABLE
from rlfuse.config._schema import Schema, kinds, schema_for

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

_POWER_OF_TWO = re.compile(r"2(?:\*\*|\^)(-?[0-9]{1,3})")


def read_settings(source: ConfigSource, words: Sequence[str] = ()) -> dict[str, Any]:
    """Return the settings of a YAML file or a dict, then of `key=value` words, by dotted key.

    verl's keys become ours, and those that are ignored are listed on stderr.
    """
    if isinstance(source, str | os.PathLike):
        source = _yaml.read_file(Path(source))
    elif not isinstance(source, Mapping | None):
        raise TypeError(f"config must be a YAML file's path or a dict, got {type(source).__name__}")
    texts = dict(map(_split_word, words))
    # How a value is read depends on the kind of run, which a rough reading is enough to tell.
    rough = {key: None if text == "null" else text for key, text in texts.items()}
    schema = Schema(schema_for({**dict(_flatten(source or {}, None)), **rough}))
    typed = {
        key: _parse(key, text, schema.type_of(key) or _translate.type_of(key, schema))
        for key, text in texts.items()
    }
    earlier = {key: value for key, value in _flatten(source or {}, schema) if key not in typed}
    if not _takes_aliases(schema):
        return {**earlier, **typed}
    settings, ignored = _translate.translate([earlier, typed], schema)
    if ignored:
        lines = [f"  {', '.join(keys)}: {reason}" for reason, keys in ignored.items()]
        print("Ignoring these keys of verl:", *lines, sep="\n", file=sys.stderr)
    return settings


def build_config(settings: Mapping[str, Any]) -> Any:
    settings = read_settings(settings)
    return _build(Schema(schema_for(settings)), settings)


def build_from(root: type, words: Sequence[str]) -> Any:
    """Build a dataclass of sections that is no run's config."""
    schema = Schema(root)
    texts = map(_split_word, words)
    return _build(schema, {key: _parse(key, text, schema.type_of(key)) for key, text in texts})


def _build(schema: Schema, settings: Mapping[str, Any]) -> Any:
    tree = OmegaConf.structured(schema.root)
    for key, value in settings.items():
        if schema.type_of(key) is None:
            raise ValueError(_explain_unknown(key, schema))
        try:
            _set(tree, key, value, schema)
        except (OmegaConfBaseException, ValueError) as error:
            raise ValueError(f"{key} can't be {value!r}: {_first_line(error)}") from None
    try:
        config = OmegaConf.to_object(tree)
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key}: {_first_line(error)}") from None
    _resolve(config)
    return config


def config_yaml(config: Any, replaced: Mapping[str, Any] | None = None) -> str:
    """Write a built config so that it reads back the same, but for the dotted keys `replaced`."""
    schema = Schema(type(config))
    tree: dict[str, Any] = {}
    for key in schema.keys:
        *sections, name = key.split(".")
        value = (replaced or {}).get(key, reduce(getattr, [*sections, name], config))
        place = reduce(lambda node, section: node.setdefault(section, {}), sections, tree)
        place[name] = _yaml.escape(value, key, schema)
    return _yaml.write(tree)


def _set(tree: Any, key: str, value: Any, schema: Schema) -> None:
    kind, table = schema.type_of(key), schema.table_of(key)
    is_item = isinstance(value, int if kind == list[int] else str | os.PathLike)
    if get_origin(kind) is list and is_item:
        value = [value]
    if kind is float and (power := _POWER_OF_TWO.fullmatch(str(value))):
        value = 2.0 ** int(power[1])
    value = _yaml.hide(value, key, schema)
    if table and OmegaConf.select(tree, table) is None:
        OmegaConf.update(tree, table, {})
    if table and kind is not Any:  # nothing nests here, so a dot is part of the name
        key, value = table, {key.removeprefix(f"{table}."): value}
    OmegaConf.update(tree, key, value)


def _resolve(section: Any) -> None:
    """Check each key, then apply the rules of each section, then those across sections."""
    for key in fields(section):
        value, allowed = getattr(section, key.name), key.metadata.get("allowed")
        if is_dataclass(value):
            try:
                _resolve(value)
            except ValueError as error:
                raise ValueError(f"{key.name}.{error}") from None
            continue
        value = _yaml.reveal(value)
        setattr(section, key.name, value)
        if value is not None and allowed and not allowed.allows(value):
            raise ValueError(f"{key.name} must be {allowed.expected}, got {value!r}")
    if hasattr(section, "resolve"):
        section.resolve()


def _flatten(
    tree: Mapping[str, Any], schema: Schema | None, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}".lstrip("+")
        if isinstance(value, Mapping) and not (schema and schema.type_of(key)):
            yield from _flatten(value, schema, f"{key}.")
        elif value is not None or not (schema and key in schema.sections):  # not an empty section
            yield key, value


def _split_word(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals:
        raise ValueError(f"expected key=value, got {word!r}")
    return key.lstrip("+"), text  # Hydra wants a + before a new key


def _parse(key: str, text: str, kind: Any) -> Any:
    # YAML would read a folder named 007 as a number, and the stop text "Question:" as a dict.
    is_list = get_origin(kind) is list and text.startswith("[") and text.endswith("]")
    if kind in (str, list[str]) and not is_list and text != "null":
        return text
    try:
        return _yaml.read_value(text)
    except Exception as error:  # YAML and OmegaConf each have their own
        raise ValueError(f"{key} can't be {text!r}: {_first_line(error)}") from None


def _takes_aliases(schema: Schema) -> bool:
    return schema.root is schema_for({})


def _explain_unknown(key: str, schema: Schema) -> str:
    if _translate.entry_for(key):
        return f"{key} is a key of verl, which only a language model's run takes"
    for kind, other in kinds().items():
        if other.type_of(key):
            return f"{key} is for {kind} only; env.id makes a run a Gymnasium run"
    section, _, name = key.rpartition(".")
    same_name = [known for known in schema.keys if known.endswith(f".{name}")]
    theirs = [known for known in TABLE if "*" not in known and _takes_aliases(schema)]
    close = difflib.get_close_matches(key, [*schema.keys, *theirs], n=1, cutoff=0.75)
    is_typo = close and difflib.SequenceMatcher(None, key, close[0]).ratio() > 0.9
    nearest = close if is_typo else same_name or close
    if nearest and key not in schema.sections:
        return f"unknown key {key}; did you mean {' or '.join(nearest)}?"
    siblings = [known for known in schema.keys if known.startswith(f"{section or name}.")]
    if siblings:
        return f"unknown key {key}; the keys are {', '.join(siblings)}"
    sections = ", ".join(field.name for field in fields(schema.root))
    return f"unknown key {key}; the sections are {sections}, and docs/config.md lists their keys"


def _first_line(error: Exception) -> str:
    return str(_yaml.reveal(str(error))).partition("\n")[0]
