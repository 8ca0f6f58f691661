"""Every config key, with its default and its range. The defaults are the arithmetic demo."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from rlfuse.data._arithmetic import ARITHMETIC
from rlfuse.models._anchor import EMA_ALPHA, KL_THRESHOLD, check_anchor
from rlfuse.ops import ADPO


@dataclass
class ModelConfig:
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class DataConfig:
    train: str = ARITHMETIC
    val: str | None = None  # None holds tasks out of `train`
    val_size: int | None = None  # None is all of `val`, or a few held-out tasks
    prompt_key: str | None = None
    answer_key: str | None = None


@dataclass
class AlgorithmConfig:
    name: str = "grpo"
    num_generations: int = 8
    # The rest are ADPO's.
    tau: float = ADPO.tau
    beta_reward: float = ADPO.beta_reward
    use_adaptive_tau: bool = ADPO.use_adaptive_tau
    adaptive_tau_alpha: float = ADPO.adaptive_tau_alpha
    adaptive_tau_min: float = ADPO.adaptive_tau_min
    beta_anchor_kl: float = ADPO.beta_anchor_kl
    drop_all_failed_prompts: bool = ADPO.drop_all_failed_prompts
    length_normalize: bool = ADPO.length_normalize
    anchor_update_mode: str = "on_policy"
    ema_alpha: float = EMA_ALPHA
    kl_threshold: float = KL_THRESHOLD

    def adpo(self) -> ADPO:
        return ADPO(**{key.name: getattr(self, key.name) for key in fields(ADPO)})

    def check(self) -> None:
        """Each message begins with its key's name."""
        for key in fields(self):
            is_shared = key.name in ("name", "num_generations")
            if self.name != "adpo" and not is_shared and getattr(self, key.name) != key.default:
                raise ValueError(f"{key.name} needs algorithm.name=adpo, got {self.name!r}")
        self.adpo()
        check_anchor(self.anchor_update_mode, self.ema_alpha, self.kl_threshold)
        if self.beta_anchor_kl and self.anchor_update_mode == "on_policy":
            raise ValueError("beta_anchor_kl needs an anchor_update_mode other than 'on_policy'")


@dataclass
class RewardConfig:
    name: str | None = None  # None picks the built-in that suits the answers
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class RolloutConfig:
    max_new_tokens: int | None = None  # None suits the data
    temperature: float = 1.0
    top_p: float = 1.0
    stop: list[str] = field(default_factory=list)
    workers: int = 1
    batch_size: int = 64


@dataclass
class TrainConfig:
    steps: int = 25
    prompts_per_step: int = 4
    lr: float = 1e-5
    max_grad_norm: float = 1.0
    micro_batch_tokens: int = 2048


@dataclass
class RunConfig:
    dir: str | None = None  # None is a new folder under runs/
    seed: int = 0


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)


def _at_least(least: int) -> tuple[Any, str]:
    return lambda value: value >= least, f"at least {least}"


_POSITIVE = (lambda value: 0 < value < math.inf, "above 0 and finite")
_NOT_EMPTY = (bool, "given")

RANGES = {
    "model.path": _NOT_EMPTY,
    "data.train": _NOT_EMPTY,
    "data.val": _NOT_EMPTY,
    "data.val_size": _at_least(1),
    "algorithm.name": (lambda name: name in ("grpo", "adpo"), "grpo or adpo"),
    "algorithm.num_generations": (lambda n: n >= 2, "at least 2, as answers are compared"),
    "rollout.max_new_tokens": _at_least(1),
    "rollout.temperature": _POSITIVE,
    "rollout.top_p": (lambda p: 0 < p <= 1, "above 0 and at most 1"),
    "rollout.stop": (
        lambda texts: all(text and isinstance(text, str) for text in texts),
        "a list of texts, none empty",
    ),
    "rollout.workers": _at_least(1),
    "rollout.batch_size": _at_least(1),
    "train.steps": _at_least(1),
    "train.prompts_per_step": _at_least(1),
    "train.lr": _POSITIVE,
    "train.max_grad_norm": (lambda norm: norm > 0, "above 0 (inf turns clipping off)"),
    "train.micro_batch_tokens": _at_least(1),
    "run.dir": _NOT_EMPTY,
    "run.seed": (lambda seed: 0 <= seed < 2**63, "from 0 to 2^63 - 1"),
}
