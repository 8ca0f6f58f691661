"""What must be on for a key of verl to have an effect."""

from typing import Any

from rlfuse.config._algorithm import AlgorithmSection
from rlfuse.config._aliases._rules import KL_LOSS, Given, Need
from rlfuse.config._presets import ALGORITHMS, option_defaults


def is_on(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0", "none"):
        raise ValueError("expected true or false")
    return str(value).lower() in ("true", "1")


def algorithm(given: Given, key: str) -> Any:
    """Return an `algorithm` key that the algorithm's name has a default for."""
    preset = ALGORITHMS.get(str(given.get("algorithm.name", AlgorithmSection.name)))
    value = given.get(f"algorithm.{key}")
    return getattr(preset, key, None) if value is None else value


def option(name: str) -> Need:
    return Need(
        lambda given: name in option_defaults(str(algorithm(given, "objective"))),
        f"an objective with `{name}`",
    )


def setting(key: str, value: Any = None) -> Need:
    if value is None:
        return Need(lambda given: given.get(key), f"`{key}`")
    return Need(lambda given: given.get(key) == value, f"`{key}={value}`")


def _has_kl_loss(given: Given) -> bool:
    return is_on(given.get(KL_LOSS, not is_on(given.get("algorithm.kl_in_reward"))))


CRITIC = Need(lambda given: algorithm(given, "advantage") == "gae", "a critic")
GRPO = Need(lambda given: algorithm(given, "advantage") in ("grpo", "dr_grpo"), "GRPO")
NOT_ADPO = Need(lambda given: given.get("algorithm.name") != "adpo", "a loss other than ADPO")
DYNAMIC = Need(lambda given: algorithm(given, "dynamic_sampling"), "dynamic sampling")
IN_LOSS = Need(_has_kl_loss, "the KL in the loss")
IN_REWARD = Need(lambda given: is_on(given.get("algorithm.kl_in_reward")), "the KL in the reward")
LORA = setting("model.lora_rank")
VLLM = setting("rollout.engine", "vllm")


def with_kl(need: Need) -> Need:
    return Need(lambda given: need.holds(given) and given.get("algorithm.kl_coef"), need.text)
