"""The sections of a Gymnasium run's config."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from rlfuse.config._common import Config, LogSection, LoopSection, RunSection
from rlfuse.config._keys import (
    FINITE,
    FRACTION,
    GIVEN,
    NORM,
    POSITIVE,
    SHARE,
    Range,
    at_least,
    key,
    one_of,
)

ON_POLICY = ("ppo", "robust_grpo")
OFF_POLICY = ("sac", "td3")
EPISODE_STEPS = 1000

_T = TypeVar("_T")


def given(value: _T | None) -> _T:
    """Read a key that `resolve` has filled in."""
    assert value is not None
    return value


def _own(
    names: tuple[str, ...], default: Any, meaning: str, allowed: Range | None, shown: str = ""
) -> Any:
    """A key of some algorithms only."""
    declared = key(None, f"{', '.join(names)}: {meaning}", allowed, shown=shown or str(default))
    return field(default=None, metadata={**declared.metadata, "own": (names, default)})


@dataclass
class GymModelSection:
    path: str | None = key(
        None, "the folder of a saved policy, to evaluate or to start from", GIVEN, shown="a new one"
    )
    hidden: list[int] = key(
        [64, 64],
        "the width of each hidden layer, in the policy and in every critic",
        Range("widths of 1 or more", ge=1),
    )


@dataclass
class GymEnvSection:
    id: str | None = key(
        None, "a Gymnasium id, or `file.py:function` that returns an environment", GIVEN
    )
    kwargs: dict[str, Any] = key({}, "arguments of the environment")
    variants: list[dict[str, Any]] = key(
        [],
        "a list of further arguments: each entry makes a variant, and all are trained on",
    )
    max_episode_steps: int | None = key(
        None,
        "the time limit of an episode",
        at_least(1),
        shown=f"the environment's, else {EPISODE_STEPS}",
    )


@dataclass
class GymAlgorithmSection:
    name: str = key(
        "ppo", "`robust_grpo` is group-robust PPO across variants", one_of(*ON_POLICY, *OFF_POLICY)
    )
    gamma: float = key(0.99, "the discount", FRACTION)
    lam: float | None = _own(ON_POLICY, 0.95, "GAE's lambda", FRACTION)
    clip: float | None = _own(ON_POLICY, 0.2, "how far the ratio may move from 1", POSITIVE)
    entropy_coef: float | None = _own(ON_POLICY, 0.0, "the entropy bonus", at_least(0))
    epochs: int | None = _own(ON_POLICY, 10, "passes over a step's experience", at_least(1))
    target_kl: float | None = _own(
        ON_POLICY,
        None,
        "a step's updates end once the policy has moved this far",
        POSITIVE,
        "no limit",
    )
    value_loss_coef: float | None = _own(
        ON_POLICY,
        None,
        "scales the critic's loss; its own Adam undoes most of that, so see `train.critic_lr`",
        at_least(0),
        "1",
    )
    group_size: int | None = _own(
        ("robust_grpo",),
        None,
        "the steps that a variant needs in an update to count as the worst",
        at_least(1),
        "1",
    )
    robustness_coef: float | None = _own(
        ("robust_grpo",), 0.1, "the extra weight of the variant with the lowest return", at_least(0)
    )
    buffer_size: int | None = _own(
        OFF_POLICY, 1_000_000, "transitions kept for replay", at_least(1)
    )
    random_steps: int | None = _own(
        OFF_POLICY, 1000, "environment steps at random before learning starts", at_least(0)
    )
    updates_per_step: float | None = _own(
        OFF_POLICY, 1.0, "updates for each later environment step", POSITIVE
    )
    tau: float | None = _own(
        OFF_POLICY,
        0.005,
        "the share by which target networks follow",
        SHARE,
    )
    alpha: float | None = _own(("sac",), 1.0, "the temperature at the start", POSITIVE)
    auto_alpha_tuning: bool | None = _own(("sac",), None, "false keeps `alpha` fixed", None, "true")
    target_update_freq: int | None = _own(
        ("sac",), None, "updates between moves of the target networks", at_least(1), "1"
    )
    target_entropy: float | None = _own(
        ("sac",),
        None,
        "the entropy, of actions in [-1, 1], that the temperature is tuned toward",
        FINITE,
        shown="minus the action's size",
    )
    policy_delay: int | None = _own(("td3",), 2, "critic updates per policy update", at_least(1))
    exploration_noise: float | None = _own(
        ("td3",), 0.1, "the std of the noise in acting, on actions in [-1, 1]", at_least(0)
    )
    target_noise: float | None = _own(
        ("td3",), 0.2, "the std of the noise on the target action", at_least(0)
    )
    target_noise_clip: float | None = _own(("td3",), 0.5, "the bound of that noise", at_least(0))

    @property
    def family(self) -> str:
        """The kind of policy that it trains."""
        return "ppo" if self.name in ON_POLICY else self.name

    def resolve(self) -> None:
        for one in fields(self):
            if "own" not in one.metadata:
                continue
            names, default = one.metadata["own"]
            if getattr(self, one.name) is None:
                setattr(self, one.name, default if self.name in names else None)
            elif self.name not in names:
                raise ValueError(f"{one.name} is for {' and '.join(names)}, not {self.name}")
        if self.auto_alpha_tuning is False and self.target_entropy is not None:
            raise ValueError("target_entropy does nothing with algorithm.auto_alpha_tuning=false")


@dataclass
class GymRolloutSection:
    steps: int | None = key(
        None,
        "environment steps in a training step, shared among all copies and variants",
        at_least(1),
        shown="1000 for PPO, else 200",
    )
    envs: int = key(1, "copies of the environment, or of each variant", at_least(1))
    workers: int = key(1, "processes that share the copies", at_least(1), free=True)


@dataclass
class GymTrainSection(LoopSection):
    steps: int = key(100, "rounds of sampling and learning", at_least(1), free=True)
    val_episodes: int = key(100, "episodes of each variant in a validation", at_least(1))
    lr: float | None = key(
        None,
        "Adam's learning rate for the policy, and for SAC's temperature",
        POSITIVE,
        shown="3e-4 for PPO, else 1e-3",
        free=True,
    )
    critic_lr: float = key(1e-3, "Adam's learning rate for the critics", POSITIVE, free=True)
    batch_size: int | None = key(
        None, "transitions in an update", at_least(1), shown="64 for PPO, else 128"
    )
    max_grad_norm: float | None = key(
        None,
        "the bound of the policy's gradient, and of the critics'",
        NORM,
        shown="0.5 for PPO, else inf",
    )
    threads: int = key(
        1, "torch's threads in the learner; wide networks gain by more", at_least(1), free=True
    )


@dataclass
class GymConfig(Config):
    kind = "Gymnasium runs"
    job = "rlfuse.control:control_job"

    model: GymModelSection = field(default_factory=GymModelSection)
    env: GymEnvSection = field(default_factory=GymEnvSection)
    algorithm: GymAlgorithmSection = field(default_factory=GymAlgorithmSection)
    rollout: GymRolloutSection = field(default_factory=GymRolloutSection)
    train: GymTrainSection = field(default_factory=GymTrainSection)
    run: RunSection = field(default_factory=RunSection)
    log: LogSection = field(default_factory=LogSection)

    def resolve(self) -> None:
        ppo, train = self.algorithm.name in ON_POLICY, self.train
        self.rollout.steps = self.rollout.steps or (1000 if ppo else 200)
        train.lr = train.lr or (3e-4 if ppo else 1e-3)
        train.batch_size = train.batch_size or (64 if ppo else 128)
        train.max_grad_norm = train.max_grad_norm or (0.5 if ppo else math.inf)
