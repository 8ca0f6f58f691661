"""The ways to a loss: advantages under an objective, with or without a teacher, and ADPO."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse._user_code import describe_error
from rlfuse.config import (
    ANSWER_TOKENS,
    BY_MAX_LENGTH,
    GROUP_ADVANTAGES,
    AlgorithmSection,
    LanguageConfig,
    user_function,
)
from rlfuse.models import Anchor, ValueModel, causal_lm, output_layer, sharing_obstacle
from rlfuse.ops import CustomObjective, Objective
from rlfuse.train._batches import Batch, MicroBatch, mini_batches
from rlfuse.train._job import State
from rlfuse.train._networks import LossTerms, Network, PolicyNetwork, PolicyScores
from rlfuse.train._ranks import Ranks
from rlfuse.train._shards import Shards
from rlfuse.train._teacher import DIVERGENCE, Divergence, Teacher

OBJECTIVE_METRICS = "objective/"
_ADPO_METRICS = ("loss", "mean_tau", "kl_penalty", "anchor_kl", "dropped_prompts")


class StepData:
    """One training step: its batch, what is known of that under the first weights, its metrics.

    Each trajectory is scored at most once, and only if something asks or passes by.
    """

    def __init__(self, number: int, batch: Batch, policy: PolicyNetwork) -> None:
        self.number = number  # from 1
        self.batch = batch  # its rewards come to include any KL penalty
        self.parts: list[Batch] = []  # one for each optimizer step
        self.old_logprobs, self.old_entropy = torch.zeros(2, len(batch.tokens))
        self.scored = torch.zeros_like(batch.live)
        self.metrics: dict[str, float] = {}
        self.notes: list[str] = []
        self._policy = policy

    def score(self, part: Batch) -> Tensor:
        """Return old log-probs that cover `part`. Only for use before the first optimizer step."""
        missing = part.having(~self.scored)
        if missing.rows:
            self.record(missing, self._policy.score(missing))
        return self.old_logprobs

    def record(self, part: Batch, scores: PolicyScores) -> None:
        new = part.live & ~self.scored
        self.old_logprobs[new], self.old_entropy[new] = scores.logprobs[new], scores.entropy[new]
        self.scored |= new

    def count_skips(self, whose: str, norms: list[float]) -> None:
        skipped = sum(not math.isfinite(norm) for norm in norms)
        self.metrics["skipped_updates"] = self.metrics.get("skipped_updates", 0) + skipped
        if skipped:
            self.notes.append(
                f"step {self.number}: the {whose}'s gradient wasn't finite, so {skipped} of its "
                f"{len(norms)} updates were skipped; if this goes on, try a lower learning rate"
            )


class LearningAlgorithm(Protocol):
    def advantages(self, step: StepData) -> Tensor:
        """Look at the whole batch, so that the learner may split it in any way. Returns `[N]`."""

    def needs_advantage(self, step: StepData) -> bool:
        """Whether a trajectory without one is sure to have no gradient throughout the step."""

    def terms(self, step: StepData, index: int, shared: LossTerms) -> LossTerms:
        """Complete the loss of `step.parts[index]`."""

    def after_step(self, step: StepData) -> None:
        """Follow an optimizer step on the last terms."""

    def release(self) -> Iterator[Tensor]:
        """Yield the tensors that it keeps on the device."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


def make_algorithm(
    config: LanguageConfig, policy: PolicyNetwork, ranks: Ranks
) -> LearningAlgorithm:
    if config.algorithm.objective is None:
        return AnchoredSoftmax(config, policy, ranks)
    if config.algorithm.teacher is not None:
        return Distillation(config, policy, ranks)
    return PolicyGradient(config, ranks)


class PolicyGradient:
    def __init__(self, config: LanguageConfig, ranks: Ranks) -> None:
        assert config.algorithm.reduction is not None
        self._estimator, self._reduction = config.algorithm.advantage, config.algorithm.reduction
        self._objective = config.algorithm.make_objective()
        if not isinstance(self._objective, Objective):
            self._objective = partial(_own_objective, config.algorithm, self._objective)
        self._max_length = config.rollout.max_new_tokens or ANSWER_TOKENS
        self._ranks = ranks
        self._critic = Critic(config, ranks) if self._estimator == "gae" else None

    def advantages(self, step: StepData) -> Tensor:
        if self._critic is not None:
            return self._critic.advantages(step)
        batch = step.batch
        if self._estimator is None:
            return torch.zeros(len(batch.tokens))
        if self._estimator in GROUP_ADVANTAGES:
            each = ops.group_advantages(batch.rewards, batch.groups, estimator=self._estimator)
        else:
            each = self._ranks.first(_own_advantages(self._estimator, batch))
        return each.float()[batch.owner]

    def needs_advantage(self, step: StepData) -> bool:
        objective, on_policy = self._objective, len(step.parts) == 1
        return isinstance(objective, Objective) and objective.needs_advantage(on_policy=on_policy)

    def terms(self, step: StepData, index: int, shared: LossTerms) -> LossTerms:
        part, reduction = step.parts[index], self._reduction
        counted = part.sampled if reduction == "token-mean" else part.totals(part.sampled) > 0
        denominator = int(counted.sum())
        if reduction == BY_MAX_LENGTH:
            reduction, denominator = "token-mean", denominator * self._max_length
        extras = {}
        if not isinstance(self._objective, Objective):
            extras = {"reward": part.rewards[part.owner], "sampler_logprobs": part.sampler_logprobs}
        return replace(
            shared,
            extras=extras,
            old_logprobs=step.old_logprobs if index else None,
            objective=self._objective,
            reduction=reduction,
            denominator=denominator,
        )

    def after_step(self, step: StepData) -> None:
        pass

    def release(self) -> Iterator[Tensor]:
        return self._critic.release() if self._critic else iter(())

    def state_dict(self) -> State:
        return {"critic": self._critic.state_dict()} if self._critic else {}

    def load_state_dict(self, state: State) -> None:
        _check_parts(state, ["critic"] if self._critic else [])
        if self._critic:
            self._critic.load_state_dict(state["critic"])


class Distillation(PolicyGradient):
    """Adds the divergence from a teacher to what the rewards give, which may be nothing."""

    def __init__(self, config: LanguageConfig, policy: PolicyNetwork, ranks: Ranks) -> None:
        super().__init__(config, ranks)
        self._keys, self._policy = config.algorithm, policy
        self._exact = self._keys.distill_loss == "exact"
        self._teacher = Teacher(config, ranks, output_layer(causal_lm(policy.model)).out_features)
        # The two take the same micro-batches.
        policy.packs_trees &= sharing_obstacle(self._teacher.model, self._teacher.model) is None

    def advantages(self, step: StepData) -> Tensor:
        advantages, batch = super().advantages(step), step.batch
        if self._exact:
            return advantages
        (theirs,) = self._policy.run(batch, lambda x: (None, [self._teacher.logprobs(x)]), 1)
        # As an advantage, minus this estimate has the reverse KL's gradient at each prefix.
        divergence = step.score(batch) - theirs
        step.metrics[DIVERGENCE] = batch.mean(divergence)
        return advantages - self._keys.distill_coef * divergence

    def needs_advantage(self, step: StepData) -> bool:
        return not self._exact and super().needs_advantage(step)

    def terms(self, step: StepData, index: int, shared: LossTerms) -> LossTerms:
        terms = super().terms(step, index, shared)
        if not self._exact:
            return terms
        each = torch.zeros_like(terms.advantages, requires_grad=True)
        (shares,) = torch.autograd.grad(terms.reduce(step.parts[index], each), each)
        weights, beta = self._keys.distill_coef * shares, self._keys.distill_beta
        if terms.token_weights is not None:
            weights = weights * terms.token_weights
        return replace(terms, divergence=Divergence(self._teacher, weights, beta, self._ranks))

    def release(self) -> Iterator[Tensor]:
        return chain(super().release(), self._teacher.model.parameters())


def _own_objective(keys: AlgorithmSection, function: CustomObjective, tokens: ops.Tokens) -> Any:
    """Call the user's function, and give its metrics their names in the log."""
    try:
        result = function(tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = describe_error(error)
        if "ref_logprobs" in cause and not (keys.kl_coef or keys.keep_reference):
            cause = "it reads ref_logprobs, which needs algorithm.keep_reference=true"
        raise ValueError(f"algorithm.objective: {keys.objective} failed: {cause}") from error
    match result:
        case (losses, Mapping() as metrics):
            return losses, {f"{OBJECTIVE_METRICS}{name}": x for name, x in metrics.items()}
    return result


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


class AnchoredSoftmax:
    """ADPO. Its loss couples a group's trajectories, so its slopes serve as advantages."""

    def __init__(self, config: LanguageConfig, policy: PolicyNetwork, ranks: Ranks) -> None:
        keys = config.algorithm
        self._objective, self._policy, self._ranks = keys.adpo(), policy, ranks
        self._anchor = None
        if keys.anchor_update_mode != "on_policy":
            mode = keys.anchor_update_mode
            self._anchor = Anchor(policy.model, mode, keys.ema_alpha, keys.kl_threshold)
        self._anchor_updates = 0
        self._anchored: Tensor | None = None  # the batch's log-probs, until the anchor changes
        self._result: ops.Loss  # of the last slopes

    def advantages(self, step: StepData) -> Tensor:
        batch = step.batch
        if self._anchor is not None:
            # The same micro-batches for both, so that equal weights give equal bits.
            step.score(batch)
            self._anchored = self._score_anchor(batch)
        else:
            # As its own anchor, the policy's log-probs cancel, so they need not be known yet.
            self._anchored = step.old_logprobs
        advantages = self._slopes(batch, step.old_logprobs)
        metrics = {f"adpo/{name}": float(self._result.metrics[name]) for name in _ADPO_METRICS}
        step.metrics.update({**metrics, "adpo/anchor_updates": self._anchor_updates})
        return advantages

    def needs_advantage(self, step: StepData) -> bool:
        return len(step.parts) == 1

    def terms(self, step: StepData, index: int, shared: LossTerms) -> LossTerms:
        part, advantages = step.parts[index], shared.advantages
        if len(step.parts) > 1:
            logprobs = self._policy.score(part).logprobs if index else step.old_logprobs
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

    def after_step(self, step: StepData) -> None:
        if self._anchor is None:
            self._anchor_updates = step.number
        elif self._anchor.after_step(float(self._ranks.first(self._result.metrics["anchor_kl"]))):
            self._anchor_updates += 1
            self._anchored = None
        step.metrics["adpo/anchor_updates"] = self._anchor_updates

    def release(self) -> Iterator[Tensor]:
        return iter(self._anchor.weights.values() if self._anchor else ())

    def state_dict(self) -> State:
        state: State = {"anchor_updates": self._anchor_updates}
        if self._anchor:
            weights = Shards(self._anchor.weights)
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


class Critic(Network):
    """PPO's critic: advantages by GAE, and its own updates."""

    def __init__(self, config: LanguageConfig, ranks: Ranks) -> None:
        if path := config.algorithm.critic_path:
            config = replace(config, model=replace(config.model, path=path))
        super().__init__(config, ranks, config.algorithm.critic_lr or config.train.lr, ValueModel)
        self._algorithm = config.algorithm

    def advantages(self, step: StepData) -> Tensor:
        """Return advantages under the critic as it is, and then fit it to the returns."""
        batch, config = step.batch, self._algorithm
        with torch.no_grad():
            (values,) = self.run(batch, lambda micro: (None, [self._values(micro)]), 1)
        advantages, returns = ops.gae(
            batch.token_rewards,
            values,
            batch.live,
            gamma=config.gamma,
            lam=config.lam,
            cu_seqlens=batch.cu_seqlens,
        )
        step.metrics["critic/value"] = batch.mean(values)
        if spread := _variance(batch, returns):
            step.metrics["critic/explained_variance"] = 1 - _variance(batch, advantages) / spread
        self._fit(step, values, returns)
        return ops.masked_whiten(advantages, batch.live) if config.whiten_advantages else advantages

    def _fit(self, step: StepData, old: Tensor, returns: Tensor) -> None:
        self.optimizer.schedule(step.number)
        results, norms, parts, keys = [], [], step.parts, self._algorithm
        if keys.critic_epochs not in (None, keys.epochs):
            groups = int(step.batch.groups.max()) + 1
            parts = mini_batches(
                step.batch, groups, keys.mini_batch_prompts, keys.critic_epochs or 1
            )
        for part in parts:
            loss = partial(
                ops.value_loss, clip=self._algorithm.value_clip, denominator=int(part.live.sum())
            )
            self.optimizer.zero_grad()
            (values,) = self.run(part, partial(self._pass, loss, old, returns), 1)
            results.append(loss(values, returns, part.live, old_values=old))
            norms.append(self.optimizer.step())
        step.count_skips("critic", norms)
        step.metrics.update(
            {
                "critic/loss": fmean(float(one.loss) for one in results),
                "critic/clip_fraction": fmean(float(x.metrics["clip_fraction"]) for x in results),
                "critic/grad_norm": fmean(norms),
            }
        )

    def _pass(
        self, loss: partial[ops.Loss], old: Tensor, returns: Tensor, micro: MicroBatch
    ) -> tuple[Tensor, list[Tensor]]:
        values = self._values(micro)
        result = loss(values, micro.take(returns), micro.loss_mask, old_values=micro.take(old))
        return result.loss, [values]

    def _values(self, micro: MicroBatch) -> Tensor:
        return self.model(micro.input_ids, micro.loss_mask, "auto")


def _variance(batch: Batch, values: Tensor) -> float:
    return batch.mean((values.double() - batch.mean(values)).square())
