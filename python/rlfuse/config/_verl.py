"""Turn verl's keys into ours, by the table in `_verl_keys`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rlfuse.config._keys import Schema
from rlfuse.config._verl_keys import TABLE, Alias, Fallback, Given, Ignored, Refused

_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)(?:,[^${}]*)?\}")
_UNSET = object()


@dataclass(frozen=True)
class _Assignment:
    """The value that one key gives to a key of ours."""

    layer: int
    source: str
    key: str
    value: Any


def entry_for(key: str) -> str | None:
    return next((pattern for pattern in TABLE if fnmatchcase(key, pattern)), None)


def type_of(key: str, schema: Schema) -> Any:
    """Return the type to read one of verl's keys as, or None."""
    rule = TABLE.get(entry_for(key) or "")
    if not isinstance(rule, Alias):
        return None
    return rule.kind or schema.type_of(rule.targets.split()[0])


def translate(
    layers: Sequence[Mapping[str, Any]], schema: Schema
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return our settings, and the ignored keys by reason. A later layer overrides an earlier.

    Keys that are neither ours nor verl's pass through.
    """
    assignments, theirs = [], {}
    for number, layer in enumerate(layers):
        for key, value in layer.items():
            if not schema.type_of(key) and (entry_for(key) or _is_empty_section(key, value)):
                theirs[key] = (number, value)
            else:
                assignments.append(_Assignment(number, key, key, value))
    values = {key: value for key, (_, value) in theirs.items() if value is not None}
    known = {**_settings(assignments), **values}
    values = {key: _dereference(value, known) for key, value in values.items()}

    ignored, refused = defaultdict(list), []
    for key, pattern in _in_table_order(values):
        given, rule = {**values, **_settings(assignments)}, TABLE[pattern]
        try:
            if reason := _reason_to_ignore(rule, values[key], given):
                ignored[reason.replace("`", "")].append(key)
            elif isinstance(rule, Alias):
                settings = _convert(rule, key.removeprefix(pattern[:-1]), values[key], given)
                assignments += [
                    _Assignment(theirs[key][0], key, *pair) for pair in settings.items()
                ]
        except (TypeError, ValueError) as error:
            refused.append(f"{key}={values[key]}: {error}".replace("`", ""))
    if refused:
        raise ValueError("\n  ".join(["these keys of verl can't be honoured:", *refused]))
    _check_agreement(list(_effective(assignments)))
    return _settings(assignments), ignored


def _is_empty_section(key: str, value: Any) -> bool:
    return value is None and any(pattern.startswith(f"{key}.") for pattern in TABLE)


def _dereference(value: Any, values: Given) -> Any:
    """Resolve a value's references now, as verl's keys are gone by the time that ours are."""
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return values.get(whole[1], value)
    return _REFERENCE.sub(lambda match: str(values.get(match[1], match[0])), value)


def _in_table_order(values: Given) -> list[tuple[str, str]]:
    order = list(TABLE)
    pairs = [(key, pattern) for key in values if (pattern := entry_for(key))]
    return sorted(pairs, key=lambda pair: order.index(pair[1]))


def _reason_to_ignore(rule: Alias | Ignored | Refused, value: Any, given: Given) -> str | None:
    if isinstance(rule, Ignored):
        return rule.reason
    if isinstance(rule, Alias):
        return f"it needs {rule.need.text}" if rule.need and not rule.need.holds(given) else None
    if (list(value) if isinstance(value, tuple) else value) in rule.harmless:
        return None
    if rule.unless and rule.unless.holds(given):
        return f"it does nothing with {rule.unless.text}"
    raise ValueError(rule.reason)


def _convert(rule: Alias, rest: str, value: Any, given: Given) -> Mapping[str, Any]:
    if rule.convert:
        return rule.convert(value, given)
    return {target.replace("*", rest): value for target in rule.targets.split()}


def _effective(assignments: Sequence[_Assignment]) -> Iterator[_Assignment]:
    """Leave out the fallbacks that aren't needed."""
    firm = [assignment for assignment in assignments if not isinstance(assignment.value, Fallback)]
    for assignment in assignments:
        if not isinstance(assignment.value, Fallback):
            yield assignment
            continue
        others = [one for one in firm if one.key == assignment.key]
        if assignment.value.even_ours:  # but a switch that is on overrides an earlier layer's "off"
            others = [one for one in others if one.value or one.layer >= assignment.layer]
        else:
            others = [one for one in others if one.source != one.key]
        if not others:
            yield _Assignment(
                assignment.layer, assignment.source, assignment.key, assignment.value.value
            )


def _settings(assignments: Sequence[_Assignment]) -> dict[str, Any]:
    """The order matters too: a dict's entry from a later layer must be set after the dict."""
    settings: dict[str, Any] = {}
    for assignment in sorted(_effective(assignments), key=lambda assignment: assignment.layer):
        settings.pop(assignment.key, None)
        settings[assignment.key] = assignment.value
    return settings


def _check_agreement(assignments: Sequence[_Assignment]) -> None:
    for assignment in (
        assignment for assignment in assignments if assignment.source != assignment.key
    ):
        for other in (other for other in assignments if other.layer == assignment.layer):
            value = _value_at(other, assignment.key)
            if (
                value is not _UNSET
                and value != assignment.value
                and str(value) != str(assignment.value)
            ):
                raise ValueError(
                    f"{assignment.source} and {other.source} disagree: they set "
                    f"{assignment.key} to {assignment.value!r} and to {value!r}"
                )


def _value_at(assignment: _Assignment, key: str) -> Any:
    if not f"{key}.".startswith(f"{assignment.key}."):
        return _UNSET
    value = assignment.value
    for name in key.removeprefix(assignment.key).split(".")[1:]:
        value = value.get(name, _UNSET) if isinstance(value, Mapping) else _UNSET
    return value
