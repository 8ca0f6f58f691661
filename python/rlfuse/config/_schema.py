"""The keys of a dataclass of sections."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin, get_type_hints

from rlfuse.config._gym import GymConfig
from rlfuse.config._language import LanguageConfig

_SAMPLES: dict[str, dict[str, Any]] = {
    "language models": {},
    "Gymnasium runs": {"env.id": "CartPole-v1"},
}


@dataclass(frozen=True)
class Key:
    type: Any  # without `| None`
    default: Any
    metadata: Mapping[str, Any]  # from `_keys.key`


class Schema:
    def __init__(self, root: type) -> None:
        self.root = root
        self.keys = dict(_keys(root))
        self.sections = {field.name for field in fields(root)} | {
            name.rpartition(".")[0] for name in self.keys
        }

    def table_of(self, name: str) -> str | None:
        """Return the dict-valued key that `name` lies inside."""
        tables = (table for table, key in self.keys.items() if get_origin(key.type) is dict)
        return next((table for table in tables if name.startswith(f"{table}.")), None)

    def type_of(self, name: str) -> Any:
        """None for an unknown key."""
        if table := self.table_of(name):
            return _required(get_args(self.keys[table].type)[1])
        return self.keys[name].type if name in self.keys else None


def schema_for(settings: Mapping[str, Any]) -> type:
    """Return the dataclass of sections that these settings, by dotted key, belong to."""
    if settings.get("env.id") is None and settings.get("algorithm.name") not in ("sac", "td3"):
        return LanguageConfig
    return GymConfig


def kinds() -> dict[str, Schema]:
    """Return the schema of each kind of run whose extra is installed."""
    found: dict[str, Schema] = {}
    for kind, settings in _SAMPLES.items():
        with suppress(ImportError):
            root = schema_for(settings)
            if all(root is not schema.root for schema in found.values()):
                found[kind] = Schema(root)
    return found


def _keys(section: type, prefix: str = "") -> Iterator[tuple[str, Key]]:
    hints = get_type_hints(section)
    for field in fields(section):
        kind = hints[field.name]
        if is_dataclass(kind):
            yield from _keys(cast(type, kind), f"{prefix}{field.name}.")
        else:
            factory = field.default_factory
            default = field.default if factory is MISSING else factory()
            yield prefix + field.name, Key(_required(kind), default, field.metadata)


def _required(kind: Any) -> Any:
    if get_origin(kind) not in (Union, UnionType):
        return kind
    others = [one for one in get_args(kind) if one is not NoneType]
    return others[0] if len(others) == 1 else kind
