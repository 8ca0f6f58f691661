"""Turn values of verl into ours."""

from collections.abc import Callable, Mapping
from typing import Any

from rlfuse.config._aliases import _needs as needs
from rlfuse.config._aliases._rules import KL_REWARD, Alias, Fallback, Given, Need
from rlfuse.config._loop import LoopSection

_KL_COEF = Fallback(0.001, even_ours=True)  # verl's default

Convert = Callable[[Any, Given], Mapping[str, Any]]


def named(target: str, names: Mapping[str, Any], need: Need | None = None) -> Alias:
    """A name stands for a value of `target`, or for a dict of settings."""

    def convert(value: Any, _: Given) -> Mapping[str, Any]:
        if str(value) not in names:
            raise ValueError(f"expected one of {', '.join(names)}")
        meaning = names[value]
        return meaning if isinstance(meaning, dict) else {target: meaning}

    renamed = [
        f"`{name}` is `{value}`" if isinstance(value, str) else f"takes `{name}`"
        for name, value in names.items()
        if value != name and not name.endswith("+")
    ]
    return Alias(target, convert, need=need, note=", ".join(renamed))


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def if_positive(target: str, otherwise: Any = None, need: Need | None = None) -> Alias:
    """verl turns an option off with 0 or -1."""

    def convert(value: Any, _: Given) -> Mapping[str, Any]:
        if isinstance(value, int | float) and value <= 0:
            return {} if otherwise is None else {target: otherwise}
        return {target: value}

    return Alias(target, convert, need=need)


def files(target: str) -> Alias:
    def convert(value: Any, _: Given) -> Mapping[str, Any]:
        files = value if isinstance(value, list | tuple) else [value]
        return {target: ",".join(map(str, files))}

    return Alias(target, convert, note="a list is joined by commas", kind=list[str])


def reward_file(prefix: str) -> Convert:
    return lambda path, given: {
        "reward.name": f"{path}:{given.get(f'{prefix}.name', 'compute_score')}"
    }


def reward_name(prefix: str) -> Convert:
    def convert(name: Any, given: Given) -> Mapping[str, Any]:
        if path := given.get(f"{prefix}.path"):
            return {"reward.name": f"{path}:{name}"}
        return {} if name == "compute_score" else {"reward.name": name}

    return convert


def score_function(name: Any, given: Given) -> Mapping[str, Any]:
    if name == "agentgym" and not given.get("env.name"):
        raise ValueError("name the environment with env.name")
    return {} if name == "agentgym" else {"reward.name": name}


def kl_loss(value: Any, given: Given) -> Mapping[str, Any]:
    if not needs.is_on(value):
        return {} if needs.IN_REWARD.holds(given) else {"algorithm.kl_coef": 0.0}
    if needs.is_on(given.get(KL_REWARD)):
        raise ValueError(f"the KL goes in the loss or in the reward, and {KL_REWARD} is on")
    return {"algorithm.kl_in_reward": False, "algorithm.kl_coef": _KL_COEF}


def kl_reward(value: Any, _: Given) -> Mapping[str, Any]:
    coefficient = {"algorithm.kl_coef": _KL_COEF} if needs.is_on(value) else {}
    return {"algorithm.kl_in_reward": needs.is_on(value), **coefficient}


def both_clips(value: Any, _: Given) -> Mapping[str, Any]:
    return dict.fromkeys(("algorithm.clip_low", "algorithm.clip_high"), Fallback(value))


def no_std(value: Any, _: Given) -> Mapping[str, Any]:
    return {} if needs.is_on(value) else {"algorithm.advantage": "dr_grpo"}


def warmup_ratio(ratio: Any, given: Given) -> Mapping[str, Any]:
    steps = int(float(ratio) * int(given.get("train.steps", LoopSection.steps)))
    return {"train.warmup_steps": Fallback(steps)} if float(ratio) else {}


def loggers(value: Any, _: Given) -> Mapping[str, Any]:
    names = list(value) if isinstance(value, list | tuple) else [value]
    if any(name not in ("console", "file", "tensorboard", "wandb") for name in names):
        raise ValueError("the loggers are console, file, tensorboard and wandb")
    return {f"log.{name}": name in names for name in ("tensorboard", "wandb")}
