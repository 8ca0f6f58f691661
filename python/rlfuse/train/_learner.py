"""The learner of a language model. All ranks get the whole batch, and take the same decisions."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from rlfuse import active_backend, ops
from rlfuse.config import STALE_IMPORTANCE_CAP, AlgorithmSection, LanguageConfig
from rlfuse.models import Snapshot
from rlfuse.rollout import Group, Weights, on_device
from rlfuse.train._algorithms import OBJECTIVE_METRICS, StepData, make_algorithm
from rlfuse.train._batches import Batch, make_batch, mini_batches
from rlfuse.train._checkpoint import check_version
from rlfuse.train._job import State, Update
from rlfuse.train._networks import LossTerms, PolicyNetwork
from rlfuse.train._preflight import domain_of
from rlfuse.train._ranks import Ranks, local
from rlfuse.train._teacher import DIVERGENCE

STATE_VERSION = 1
_FAR_BEYOND_ROUNDING = 0.1  # of a log-prob
# Of a GPU: for a sampler that names no share, as its cache grows, and for what none accounts for.
_SAMPLERS_SHARE, _SPARE_SHARE = 0.7, 0.1


class PolicyLearner:
    def __init__(self, config: LanguageConfig, *, device: str) -> None:
        config = replace(config, model=on_device(config.model, device))
        self._config, self._keys = config, config.algorithm
        self._ranks, self._offload = Ranks(device), HostOffload()
        self._seed, self._steps = config.run.seed, 0
        with self._seeded():
            self._policy = PolicyNetwork(config, self._ranks)
            self._algorithm = make_algorithm(config, self._policy, self._ranks)
        self._kl = self._keys.kl()
        kept = self._kl or self._keys.keep_reference
        self._reference = Snapshot(self._policy.model) if kept else None
        self._cap = self._keys.importance_cap
        if self._cap is None and config.train.max_staleness:
            self._cap = STALE_IMPORTANCE_CAP
        self._notes = tuple(_key_notes(config, self._ranks))

    def update(self, groups: Sequence[Group]) -> Update:
        self._offload.restore()
        self._steps += 1
        with self._seeded():
            step, useful, shared = self._prepare(groups)
            loss, norm = self._optimize(step, useful, shared)
        step.metrics.update(_start_metrics(step))
        if step.number == 1:  # no sample is stale yet
            step.notes += _gap_notes(step.metrics, self._config)
        if self._kl and shared.ref_logprobs is not None:
            logprobs, live = (step.old_logprobs, shared.ref_logprobs), step.batch.live
            kl = ops.token_kl(*logprobs, live, estimator=self._kl.estimator)
            step.metrics["kl"] = step.batch.mean(kl)
        return Update(
            loss=loss,
            grad_norm=norm,
            backend=active_backend(self._ranks.device),
            metrics=step.metrics,
            advantages=step.batch.means(shared.advantages),
            notes=(*self._notes, *step.notes),
        )

    def _prepare(self, groups: Sequence[Group]) -> tuple[StepData, Batch, LossTerms]:
        """Return the step, the part of it that may have a gradient, and what all steps share."""
        keys, batch = self._keys, make_batch(groups)
        step, task_rewards = StepData(self._steps, batch, self._policy), batch.rewards
        reference = self._score_reference(batch)
        if self._kl and reference is not None and keys.kl_in_reward:
            step.batch = batch = _with_kl_in_rewards(batch, step.score(batch), reference, self._kl)
        step.parts = mini_batches(batch, len(groups), keys.mini_batch_prompts, keys.epochs or 1)
        advantages = self._algorithm.advantages(step)

        kl = None if keys.kl_in_reward else self._kl
        useful = batch
        if not kl and not keys.entropy_coef and self._algorithm.needs_advantage(step):
            # The others cost nothing. They only count in the denominator.
            useful = batch.having(advantages != 0)
        weights = []
        if self._cap:
            weights.append(_importance_weights(step, useful, self._cap))
        if keys.group_key:
            weights.append(_robust_weights(step, task_rewards, groups, keys))
        # The first optimizer step scores its own part as it goes. Later ones need old log-probs,
        # and the entropy needs a pass wherever the sampler gave no log-prob.
        later = useful.live & ~step.parts[0].live
        step.score(batch.having(later | (batch.sampler_logprobs.isnan() & ~useful.live)))
        shared = LossTerms(
            advantages=advantages,
            token_weights=reduce(torch.mul, weights) if weights else None,
            ref_logprobs=reference,
            kl=kl,
            entropy_coef=keys.entropy_coef,
        )
        return step, useful, shared

    def _score_reference(self, batch: Batch) -> Tensor | None:
        if self._reference is None:
            return None
        with self._reference.in_place_of_policy():
            return self._policy.score(batch).logprobs

    def _optimize(self, step: StepData, useful: Batch, shared: LossTerms) -> tuple[float, float]:
        """Take the optimizer steps, and return the mean loss and norm."""
        optimizer = self._policy.optimizer
        step.metrics["lr"] = optimizer.schedule(step.number)
        results, norms, drifts = [], [], []
        for index, whole_part in enumerate(step.parts):
            part = whole_part.having(useful.live)
            terms = self._algorithm.terms(step, index, shared)
            optimizer.zero_grad()
            scores = self._policy.backward(part, terms)
            if index == 0:
                step.record(part, scores)
            else:
                drift = part.mean(ops.token_kl(step.old_logprobs, scores.logprobs, part.live))
                drifts.append(float(self._ranks.first(torch.tensor(drift))))
                if drifts[-1] > (self._keys.target_kl or math.inf):
                    break
            results.append(terms.evaluate(part, scores))
            norms.append(optimizer.step())
            if math.isfinite(norms[-1]):
                self._algorithm.after_step(step)
        step.count_skips("policy", norms)
        if drifts:
            step.metrics.update(approx_kl=max(drifts), updates=len(norms))
        for name in dict.fromkeys(name for one in results for name in one.metrics):
            always = name.startswith(OBJECTIVE_METRICS) or name == DIVERGENCE
            if always or (drifts and name == "clip_fraction"):
                step.metrics[name] = fmean(
                    float(one.metrics[name]) for one in results if name in one.metrics
                )
        return sum(float(one.loss) for one in results) / len(results), fmean(norms)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """The seed and the step are all the random state there is, on any number of ranks."""
        device = self._ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(np.random.default_rng([self._seed, self._steps, 2]).integers(2**63))
            yield

    def weights(self) -> Weights:
        self._offload.restore()
        return self._policy.changed_weights()

    def sleep(self) -> None:
        if self._ranks.device.type != "cuda":
            return
        self._policy.optimizer.drop_gradients()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        share = self._config.rollout.gpu_memory_utilization or _SAMPLERS_SHARE
        if free < (share + _SPARE_SHARE) * total:
            self._offload.move_out(part for part in self._release() if part.is_cuda)
            torch.cuda.empty_cache()

    def _release(self) -> Iterator[Tensor]:
        reference = self._reference.weights.values() if self._reference else ()
        return map(local, chain(self._policy.release(), self._algorithm.release(), reference))

    def state_dict(self) -> State:
        """The reference isn't in it: that is the policy at `model.path`."""
        self._offload.restore()
        return {
            "version": STATE_VERSION,
            "seed": self._seed,
            "steps": self._steps,
            **self._policy.state_dict(),
            "algorithm": self._algorithm.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        check_version("the learner's state", state.get("version"), STATE_VERSION)
        self._offload.restore()
        self._algorithm.load_state_dict(state["algorithm"])
        self._policy.load_state_dict(state)
        self._seed, self._steps = state["seed"], state["steps"]

    def save(self, folder: Path) -> None:
        self._offload.restore()
        self._policy.save(folder)


def _key_notes(config: LanguageConfig, ranks: Ranks) -> Iterator[str]:
    """Yield a note for each valid key that does nothing in this run, or not what it seems to."""
    keys = config.algorithm
    if (other := keys.amounts_to()) != keys.name:
        yield f"other algorithm keys override all that sets {keys.name} apart, so this is {other}"
    one_part = (keys.mini_batch_prompts or math.inf) >= config.train.prompts_per_step
    if one_part and keys.epochs == 1 and (keys.has_own_clips() or keys.target_kl):
        yield (
            "with one update a step the ratio is always 1, so clips and target_kl never act; "
            "algorithm.epochs or a smaller algorithm.mini_batch_prompts gives more updates"
        )
    if config.rollout.narrows and not (config.rollout.replay_support or keys.only_divergence):
        yield (
            "answers are sampled from the tokens that rollout.top_p and rollout.top_k keep, but "
            "the gradient is that of the softmax over all tokens, so it is biased; "
            "rollout.replay_support=true takes it over the kept ones"
        )
    if config.model.offload and ranks.device.type == "cpu":
        yield "model.offload saves nothing here, as the learner computes on the CPU"


def _with_kl_in_rewards(batch: Batch, own: Tensor, reference: Tensor, kl: ops.KLPenalty) -> Batch:
    penalty = ops.kl_penalized_rewards(torch.zeros_like(own), own, reference, batch.live, kl=kl)
    # A NaN here would pass for a missing reward. Without it, the NaN reaches the gradient.
    rewards = batch.rewards + batch.totals(penalty).nan_to_num()
    return replace(batch, rewards=rewards, token_rewards=batch.token_rewards + penalty)


def _robust_weights(
    step: StepData, rewards: Tensor, groups: Sequence[Group], config: AlgorithmSection
) -> Tensor:
    """Return `[N]` weights. `rewards` are the tasks' own, without a KL penalty."""
    numbers: dict[str, int] = {}
    ids = [
        numbers.setdefault(domain_of(group.task, str(config.group_key)), len(numbers))
        for group in groups
    ]
    known = rewards.isfinite()
    rewards, domains = rewards[known], torch.tensor(ids).long()[step.batch.groups[known]]
    weights = torch.zeros(len(known), dtype=torch.float64)
    weights[known] = ops.robust_weights(rewards, domains, robustness_coef=config.robustness_coef)
    means = [float(rewards[domains == domain].mean()) for domain in domains.unique()]
    step.metrics["robust/domains"] = len(means)
    if means:
        step.metrics["robust/worst_reward"] = min(means)
    if len(numbers) == 1:
        step.notes.append(
            f"all tasks of a step have the same {config.group_key}, so none is the worst; "
            "algorithm.group_key names the column to compare by"
        )
    return weights.float()[step.batch.owner]


def _importance_weights(step: StepData, useful: Batch, cap: float) -> Tensor:
    """Return `[N]` weights that lead from the sampler's policy to the learner's."""
    result = ops.importance_weights(
        step.score(useful), useful.sampler_logprobs, useful.live, max_ratio=cap
    )
    if useful.rows:
        for name in ("mean_weight", "clip_fraction"):
            step.metrics[f"importance/{name}"] = float(result.metrics[name])
    return result.weights


def _start_metrics(step: StepData) -> dict[str, float]:
    """Where the learner ran no pass, minus the sampler's log-prob estimates the entropy."""
    batch = step.batch
    given = batch.sampled & ~batch.sampler_logprobs.isnan()
    entropy = torch.where(step.scored, step.old_entropy, -batch.sampler_logprobs)
    metrics = {
        "entropy": float(entropy[step.scored | given].double().mean()),
        "logprobs_missing": int((batch.sampled & ~given).sum()),
    }
    gaps = (step.old_logprobs - batch.sampler_logprobs)[step.scored & given].abs()
    if len(gaps):
        metrics |= {"logprob_gap": float(gaps.max()), "logprob_gap_mean": float(gaps.mean())}
    return metrics


def _gap_notes(metrics: Mapping[str, float], config: LanguageConfig) -> list[str]:
    """In bf16 single tokens can be far apart, as where rounding picks another expert."""
    largest, mean = metrics.get("logprob_gap", 0), metrics.get("logprob_gap_mean", 0)
    if (largest if config.model.dtype == "float32" else mean) <= _FAR_BEYOND_ROUNDING:
        return []
    causes = [
        "a model whose output depends on padding, the cache or the other rows of a pass (rotary "
        "scaling that follows the length, recurrent layers, experts with a capacity)",
        "an attention kernel that lacks one of its features (try model.attention=eager)",
    ]
    if config.model.dtype != "float32":
        causes.append("a model that needs more precision (try model.dtype=float32)")
    if config.rollout.engine == "vllm":
        causes.append("vLLM's own version of the model (try rollout.engine=transformers)")
    return [
        f"the sampler's and the learner's log-probs disagree far beyond rounding, by up to "
        f"{largest:.2g} and {mean:.2g} on average, so the run trains on another policy than it "
        f"samples. Likely causes: {'; '.join(causes)}"
    ]


class HostOffload:
    """Free tensors' device memory for a while, and leave every reference to them as it is.

    It moves storages, not tensors, so FSDP2's and the optimizer's views need no repair.
    A tensor must not be read meanwhile.
    """

    def __init__(self) -> None:
        self._moved: list[tuple[UntypedStorage, UntypedStorage]] = []

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        """Does nothing until those moved before are restored."""
        if self._moved:
            return
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if size := storage.nbytes():  # 0 if another view of it is moved already
                kept = torch.empty(size, dtype=torch.uint8).untyped_storage()
                kept.copy_(storage)
                self._moved.append((storage, kept))
                storage.resize_(0)

    def restore(self) -> None:
        while self._moved:
            storage, kept = self._moved[-1]
            storage.resize_(kept.nbytes())
            storage.copy_(kept)
            self._moved.pop()
