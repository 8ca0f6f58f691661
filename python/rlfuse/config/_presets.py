"""What the names of algorithms and objectives stand for."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from rlfuse import _user_code, ops
from rlfuse.ops import CustomObjective, Objective

OBJECTIVES: Mapping[str, type[Objective]] = {
    kind.__name__.lower(): kind
    for kind in (
        *(ops.PPO, ops.GSPO, ops.CISPO, ops.SAPO, ops.Reinforce),
        *(ops.DRO, ops.DPPO, ops.GMPO, ops.VESPO),
    )
}
GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo")
BY_MAX_LENGTH = "seq-mean-token-sum-norm"
REDUCTIONS = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", BY_MAX_LENGTH)
CLIPS = ("clip_low", "clip_high", "dual_clip")


@dataclass(frozen=True, kw_only=True)
class Preset:
    """An algorithm's defaults, under the names of their keys."""

    objective: str | None = "ppo"
    advantage: str | None = "grpo"
    reduction: str | None = "token-mean"
    clip_high: float | None = None  # None is the objective's own
    epochs: int = 1
    dynamic_sampling: bool = False
    group_key: str | None = None


ALGORITHMS: Mapping[str, Preset] = {
    "grpo": Preset(),
    "dapo": Preset(clip_high=0.28, dynamic_sampling=True),
    "dr_grpo": Preset(advantage="dr_grpo", reduction=BY_MAX_LENGTH),
    "rloo": Preset(advantage="rloo", reduction="seq-mean-token-sum"),
    "gspo": Preset(objective="gspo", reduction="seq-mean-token-mean"),
    "cispo": Preset(objective="cispo"),
    "ppo": Preset(advantage="gae", epochs=2),
    "robust_grpo": Preset(group_key="data_source"),
    "adpo": Preset(objective=None, advantage=None, reduction=None),
}


def option_defaults(objective: str | None) -> dict[str, Any]:
    """Return the options of a built-in objective. Any other has none that we know."""
    if objective is None or objective not in OBJECTIVES:
        return {}
    return {option.name: option.default for option in fields(OBJECTIVES[objective])}


def make_objective(name: str, options: Mapping[str, Any]) -> Objective | CustomObjective:
    if name in OBJECTIVES:
        _check_call(f"objective_kwargs don't suit {name}", OBJECTIVES[name], **options)
        try:
            return OBJECTIVES[name](**options)
        except (TypeError, ValueError) as error:
            place = "" if str(error).startswith(CLIPS) else "objective_kwargs."
            raise ValueError(f"{place}{error}") from None
    return partial(user_function("objective", name, "tokens", **options), **options)


def user_function(key: str, spec: str, /, *arguments: str, **options: Any) -> Any:
    """Return the function at `file.py:name`, once it is known to take these arguments."""
    try:
        function = _user_code.load(spec, key)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"{key}: {spec} isn't a function")
    call = ", ".join([*arguments, *(f"{name}=..." for name in options)])
    _check_call(f"{key}: {spec} can't be called with ({call})", function, *arguments, **options)
    return function


def _check_call(problem: str, function: Any, /, *arguments: str, **options: Any) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "nothing"
        raise ValueError(f"{problem}: {error}; it takes {takes}") from None
