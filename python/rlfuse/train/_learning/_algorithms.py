"""The two ways from rewards to a loss: advantages under an objective, and ADPO."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse._user_code import describe_error
from rlfuse.config import BY_MAX_LENGTH, GROUP_ADVANTAGES, LanguageConfig, user_function
from rlfuse.models import Anchor
from rlfuse.ops import Objective
from rlfuse.train._language._job import ANSWER_TOKENS
from rlfuse.train._learning._batches import Batch
from rlfuse.train._learning._critic import Critic
from rlfuse.train._learning._lesson import Lesson
from rlfuse.train._learning._policy import Policy
from rlfuse.train._learning._ranks import Ranks
from rlfuse.train._learning._terms import Terms
from rlfuse.train._records import State

_ADPO_METRICS = ("loss", "mean_tau", "kl_penalty", "anchor_kl", "dropped_prompts")


class Algorithm(Protocol):
    def advantages(self, lesson: Lesson) -> Tensor:
        """Look at the whole batch, so that the learner may split it in any way. Returns `[N]`."""

    def needs_advantage(self, lesson: Lesson) -> bool:
        """Whether a trajectory without one is sure to have no gradient throughout the lesson."""

    def terms(self, lesson: Lesson, index: int, shared: Terms) -> Terms:
        """Complete the loss of `lesson.parts[index]`."""

    def after_step(self, lesson: Lesson) -> None:
        """Follow an optimizer step on the last terms."""

    def release(self) -> Iterator[Tensor]:
        """Yield the tensors that it keeps on the device."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


def make_algorithm(config: LanguageConfig, policy: Policy, ranks: Ranks) -> Algorithm:
    if config.algorithm.objective is None:
        return ADPO(config, policy, ranks)
    return PolicyGradient(config, ranks)


class PolicyGradient:
    def __init__(self, config: LanguageConfig, ranks: Ranks) -> None:
        assert config.algorithm.advantage is not None
        assert config.algorithm.reduction is not None
        self._estimator, self._reduction = config.algorithm.advantage, config.algorithm.reduction
        self._objective = config.algorithm.make_objective()
        self._max_length = config.rollout.max_new_tokens or ANSWER_TOKENS
        self._ranks = ranks
        self._critic = Critic(config, ranks) if self._estimator == "gae" else None

    def advantages(self, lesson: Lesson) -> Tensor:
        if self._critic is not None:
            return self._critic.advantages(lesson)
        batch = lesson.batch
        if self._estimator in GROUP_ADVANTAGES:
            each = ops.group_advantages(batch.rewards, batch.groups, estimator=self._estimator)
        else:
            each = self._ranks.first(_own_advantages(self._estimator, batch))
        return each.float()[batch.owner]

    def needs_advantage(self, lesson: Lesson) -> bool:
        if isinstance(self._objective, ops.DRO):
            return len(lesson.parts) == 1
        return isinstance(self._objective, Objective)

    def terms(self, lesson: Lesson, index: int, shared: Terms) -> Terms:
        part, reduction = lesson.parts[index], self._reduction
        counted = part.sampled if reduction == "token-mean" else part.totals(part.sampled) > 0
        denominator = int(counted.sum())
        if reduction == BY_MAX_LENGTH:
            reduction, denominator = "token-mean", denominator * self._max_length
        return replace(
            shared,
            old_logprobs=lesson.start.logprobs if index else None,
            objective=self._objective,
            reduction=reduction,
            denominator=denominator,
        )

    def after_step(self, lesson: Lesson) -> None:
        pass

    def release(self) -> Iterator[Tensor]:
        return self._critic.release() if self._critic else iter(())

    def state_dict(self) -> State:
        return {"critic": self._critic.state_dict()} if self._critic else {}

    def load_state_dict(self, state: State) -> None:
        _check_parts(state, ["critic"] if self._critic else [])
        if self._critic:
            self._critic.load_state_dict(state["critic"])


def _own_advantages(spec: str, batch: Batch) -> Tensor:
    """The user's function sees only the trajectories that have a reward."""
    known, advantages = batch.rewards.isfinite(), torch.zeros_like(batch.rewards)
    if not known.any():
        return advantages
    function = user_function("advantage", spec, "rewards", "groups")
    try:
        result = function(batch.rewards[known], batch.groups[known])
        result = torch.as_tensor(result, dtype=torch.float64).detach()
    except Exception as error:
        raise ValueError(f"algorithm.advantage: {spec} failed: {describe_error(error)}") from error
    if result.shape != (count := int(known.sum()),):
        raise ValueError(
            f"algorithm.advantage: {spec} must return one number for each of the {count} rewards, "
            f"got shape {list(result.shape)}"
        )
    return advantages.masked_scatter(known, result)


class ADPO:
    """Its loss couples a group's trajectories, so the learner follows its slopes as advantages."""

    def __init__(self, config: LanguageConfig, policy: Policy, ranks: Ranks) -> None:
        keys = config.algorithm
        self._objective, self._policy, self._ranks = keys.adpo(), policy, ranks
        self._anchor = None
        if keys.anchor_update_mode != "on_policy":
            mode = keys.anchor_update_mode
            self._anchor = Anchor(policy.model, mode, keys.ema_alpha, keys.kl_threshold)
        self._anchor_updates = 0
        self._anchored: Tensor | None = None  # the batch's log-probs, until the anchor changes
        self._result: ops.Loss  # of the last slopes

    def advantages(self, lesson: Lesson) -> Tensor:
        batch = lesson.batch
        if self._anchor is not None:
            # The same micro-batches for both, so that equal weights give equal bits.
            lesson.start.of(batch)
            self._anchored = self._score_anchor(batch)
        else:
            # As its own anchor, the policy's log-probs cancel, so they need not be known yet.
            self._anchored = lesson.start.logprobs
        advantages = self._slopes(batch, lesson.start.logprobs)
        metrics = {f"adpo/{name}": float(self._result.metrics[name]) for name in _ADPO_METRICS}
        lesson.metrics.update({**metrics, "adpo/anchor_updates": self._anchor_updates})
        return advantages

    def needs_advantage(self, lesson: Lesson) -> bool:
        return len(lesson.parts) == 1

    def terms(self, lesson: Lesson, index: int, shared: Terms) -> Terms:
        part, advantages = lesson.parts[index], shared.advantages
        if len(lesson.parts) > 1:
            logprobs = self._policy.score(part).logprobs if index else lesson.start.logprobs
            advantages = self._slopes(part, logprobs)
        # The slopes have their own denominators, and the penalties are token means.
        tokens = max(int(part.sampled.sum()), 1)
        return replace(
            shared,
            advantages=advantages,
            kl=shared.kl and replace(shared.kl, coef=shared.kl.coef / tokens),
            entropy_coef=shared.entropy_coef / tokens,
            value=float(self._result.loss),
        )

    def _slopes(self, part: Batch, logprobs: Tensor) -> Tensor:
        advantages, self._result = ops.adpo_advantages(
            logprobs,
            self._score_anchor(part) if self._anchored is None else self._anchored,
            part.rewards,
            part.groups,
            part.live,
            objective=self._objective,
            cu_seqlens=part.cu_seqlens,
        )
        return advantages

    def _score_anchor(self, part: Batch) -> Tensor:
        assert self._anchor is not None
        with self._anchor.in_place_of_policy():
            return self._policy.score(part).logprobs

    def after_step(self, lesson: Lesson) -> None:
        if self._anchor is None:
            self._anchor_updates = lesson.number
        elif self._anchor.after_step(float(self._ranks.first(self._result.metrics["anchor_kl"]))):
            self._anchor_updates += 1
            self._anchored = None
        lesson.metrics["adpo/anchor_updates"] = self._anchor_updates

    def release(self) -> Iterator[Tensor]:
        return iter(self._anchor.weights.values() if self._anchor else ())

    def state_dict(self) -> State:
        state: State = {"anchor_updates": self._anchor_updates}
        if self._anchor:
            weights = self._ranks.gather(self._anchor.weights.items(), copy=True)
            state["anchor"] = {"weights": weights, "window": list(self._anchor.window)}
        return state

    def load_state_dict(self, state: State) -> None:
        _check_parts(state, ["anchor", "anchor_updates"] if self._anchor else ["anchor_updates"])
        self._anchor_updates = state["anchor_updates"]
        if self._anchor:
            self._ranks.scatter(self._anchor.weights, state["anchor"]["weights"])
            self._anchor.window.clear()
            self._anchor.window.extend(state["anchor"]["window"])


def _check_parts(state: State, expected: list[str]) -> None:
    if sorted(state) != expected:
        raise ValueError(
            f"the checkpoint is of another algorithm: beside the policy it holds {sorted(state)}, "
            f"and this one needs {expected}"
        )
