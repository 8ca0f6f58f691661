"""Turn verl's keys into ours."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rlfuse.config._aliases._rules import Alias, Fallback, Given, Ignored, Refused
from rlfuse.config._aliases._table import TABLE
from rlfuse.config._schema import Schema

_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)(?:,[^${}]*)?\}")
_UNSET = object()


@dataclass(frozen=True)
class _Claim:
    """One key's wish for the value of a key of ours."""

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
    claims, theirs = [], {}
    for number, layer in enumerate(layers):
        for key, value in layer.items():
            if not schema.type_of(key) and (entry_for(key) or _is_empty_section(key, value)):
                theirs[key] = (number, value)
            else:
                claims.append(_Claim(number, key, key, value))
    values = {key: value for key, (_, value) in theirs.items() if value is not None}
    known = {**_winners(claims), **values}
    values = {key: _dereference(value, known) for key, value in values.items()}

    ignored, refused = defaultdict(list), []
    for key, pattern in _in_table_order(values):
        given, rule = {**values, **_winners(claims)}, TABLE[pattern]
        try:
            if reason := _reason_to_ignore(rule, values[key], given):
                ignored[reason.replace("`", "")].append(key)
            elif isinstance(rule, Alias):
                settings = _convert(rule, key.removeprefix(pattern[:-1]), values[key], given)
                claims += [_Claim(theirs[key][0], key, *pair) for pair in settings.items()]
        except (TypeError, ValueError) as error:
            refused.append(f"{key}={values[key]}: {error}".replace("`", ""))
    if refused:
        raise ValueError("\n  ".join(["these keys of verl can't be honoured:", *refused]))
    _check_agreement(list(_standing(claims)))
    return _winners(claims), ignored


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


def _standing(claims: Sequence[_Claim]) -> Iterator[_Claim]:
    """Leave out the fallbacks that aren't needed."""
    firm = [claim for claim in claims if not isinstance(claim.value, Fallback)]
    for claim in claims:
        if not isinstance(claim.value, Fallback):
            yield claim
            continue
        rivals = [one for one in firm if one.key == claim.key]
        if claim.value.even_ours:  # but a switch that is on overrides an earlier layer's "off"
            rivals = [one for one in rivals if one.value or one.layer >= claim.layer]
        else:
            rivals = [one for one in rivals if one.source != one.key]
        if not rivals:
            yield _Claim(claim.layer, claim.source, claim.key, claim.value.value)


def _winners(claims: Sequence[_Claim]) -> dict[str, Any]:
    """The order matters too: a dict's entry from a later layer must be set after the dict."""
    settings: dict[str, Any] = {}
    for claim in sorted(_standing(claims), key=lambda claim: claim.layer):
        settings.pop(claim.key, None)
        settings[claim.key] = claim.value
    return settings


def _check_agreement(claims: Sequence[_Claim]) -> None:
    for claim in (claim for claim in claims if claim.source != claim.key):
        for other in (other for other in claims if other.layer == claim.layer):
            value = _value_at(other, claim.key)
            if value is not _UNSET and value != claim.value and str(value) != str(claim.value):
                raise ValueError(
                    f"{claim.source} and {other.source} disagree: they set {claim.key} to "
                    f"{claim.value!r} and to {value!r}"
                )


def _value_at(claim: _Claim, key: str) -> Any:
    if not f"{key}.".startswith(f"{claim.key}."):
        return _UNSET
    value = claim.value
    for name in key.removeprefix(claim.key).split(".")[1:]:
        value = value.get(name, _UNSET) if isinstance(value, Mapping) else _UNSET
    return value
