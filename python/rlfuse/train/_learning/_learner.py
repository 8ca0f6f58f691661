"""The learner of a language model. All ranks get the whole batch, and take the same decisions."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlfuse import active_backend, ops
from rlfuse.config import STALE_IMPORTANCE_CAP, LanguageConfig
from rlfuse.models import Snapshot
from rlfuse.rollout import Group, Weights
from rlfuse.train._learning import _shaping
from rlfuse.train._learning._algorithms import make_algorithm
from rlfuse.train._learning._batches import Batch, make_batch, mini_batches
from rlfuse.train._learning._lesson import Lesson, StartScores
from rlfuse.train._learning._parking import Parking
from rlfuse.train._learning._policy import Policy
from rlfuse.train._learning._ranks import Ranks, local
from rlfuse.train._learning._terms import Terms
from rlfuse.train._records import State, Update
from rlfuse.train._state_file import check_version

STATE_VERSION = 1


class PolicyLearner:
    def __init__(self, config: LanguageConfig, *, device: str) -> None:
        self._keys = replace(config.algorithm)
        self._keys.resolve()
        config = replace(config, algorithm=self._keys)
        self._ranks, self._parking = Ranks(device), Parking()
        self._seed, self._steps = config.run.seed, 0
        with self._seeded():
            self._policy = Policy(config, self._ranks)
            self._algorithm = make_algorithm(config, self._policy, self._ranks)
        self._kl = self._keys.kl()
        self._reference = Snapshot(self._policy.model) if self._kl else None
        self._cap = self._keys.importance_cap
        if self._cap is None and config.train.max_staleness:
            self._cap = STALE_IMPORTANCE_CAP
        self._notes = tuple(_key_notes(config, self._ranks))

    def update(self, groups: Sequence[Group]) -> Update:
        self._parking.restore()
        self._steps += 1
        with self._seeded():
            lesson, useful, shared = self._prepare(groups)
            loss, norm = self._optimize(lesson, useful, shared)
        lesson.metrics.update(_shaping.start_metrics(lesson))
        if self._kl and shared.ref_logprobs is not None:
            logprobs, live = (lesson.start.logprobs, shared.ref_logprobs), lesson.batch.live
            kl = ops.token_kl(*logprobs, live, estimator=self._kl.estimator)
            lesson.metrics["kl"] = lesson.batch.mean(kl)
        return Update(
            loss=loss,
            grad_norm=norm,
            backend=active_backend(self._ranks.device),
            metrics=lesson.metrics,
            notes=(*self._notes, *lesson.notes),
        )

    def _prepare(self, groups: Sequence[Group]) -> tuple[Lesson, Batch, Terms]:
        """Return the lesson, the part of it that may have a gradient, and what all steps share."""
        keys, batch = self._keys, make_batch(groups)
        start, task_rewards = StartScores(self._policy, batch), batch.rewards
        reference = self._score_reference(batch)
        if self._kl and reference is not None and keys.kl_in_reward:
            batch = _shaping.with_kl_in_rewards(batch, start.of(batch), reference, self._kl)
        parts = mini_batches(batch, len(groups), keys.mini_batch_prompts, keys.epochs or 1)
        lesson = Lesson(number=self._steps, batch=batch, parts=parts, start=start)
        advantages = self._algorithm.advantages(lesson)

        kl = None if keys.kl_in_reward else self._kl
        useful = batch
        if not kl and not keys.entropy_coef and self._algorithm.needs_advantage(lesson):
            # The others cost nothing. They only count in the denominator.
            useful = batch.having(advantages != 0)
        weights = []
        if self._cap:
            weights.append(_shaping.importance_weights(lesson, useful, self._cap))
        if keys.group_key:
            weights.append(_shaping.robust_weights(lesson, task_rewards, groups, keys))
        # The first optimizer step scores its own part as it goes. Later ones need old log-probs,
        # and the entropy needs a pass wherever the sampler gave no log-prob.
        later = useful.live & ~parts[0].live
        start.of(batch.having(later | (batch.sampler_logprobs.isnan() & ~useful.live)))
        shared = Terms(
            advantages=advantages,
            token_weights=reduce(torch.mul, weights) if weights else None,
            ref_logprobs=reference,
            kl=kl,
            entropy_coef=keys.entropy_coef,
        )
        return lesson, useful, shared

    def _score_reference(self, batch: Batch) -> Tensor | None:
        if self._reference is None:
            return None
        with self._reference.in_place_of_policy():
            return self._policy.score(batch).logprobs

    def _optimize(self, lesson: Lesson, useful: Batch, shared: Terms) -> tuple[float, float]:
        """Take the optimizer steps, and return the mean loss and norm."""
        optimizer = self._policy.optimizer
        lesson.metrics["lr"] = optimizer.schedule(lesson.number)
        results, norms, drifts = [], [], []
        for index, whole_part in enumerate(lesson.parts):
            part = whole_part.having(useful.live)
            terms = self._algorithm.terms(lesson, index, shared)
            optimizer.zero_grad()
            scores = self._policy.backward(part, terms)
            if index == 0:
                lesson.start.record(part, scores)
            else:
                drift = part.mean(ops.token_kl(lesson.start.logprobs, scores.logprobs, part.live))
                drifts.append(float(self._ranks.first(torch.tensor(drift))))
                if drifts[-1] > (self._keys.target_kl or math.inf):
                    break
            results.append(terms.evaluate(part, scores))
            norms.append(optimizer.step())
            if math.isfinite(norms[-1]):
                self._algorithm.after_step(lesson)
        lesson.count_skips("policy", norms)
        if drifts:
            clipped = fmean(float(one.metrics["clip_fraction"]) for one in results)
            lesson.metrics.update(approx_kl=max(drifts), clip_fraction=clipped, updates=len(norms))
        return sum(float(one.loss) for one in results) / len(results), fmean(norms)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """The seed and the step are all the random state there is, on any number of ranks."""
        device = self._ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(np.random.default_rng([self._seed, self._steps, 2]).integers(2**63))
            yield

    def weights(self) -> Weights:
        self._parking.restore()
        return {name: weight.numpy() for name, weight in self._policy.changed_weights().items()}

    def sleep(self) -> None:
        if self._ranks.device.type == "cuda":
            self._parking.park(part for part in self._release() if part.is_cuda)
            torch.cuda.empty_cache()

    def _release(self) -> Iterator[Tensor]:
        reference = self._reference.weights.values() if self._reference else ()
        return map(local, chain(self._policy.release(), self._algorithm.release(), reference))

    def state_dict(self) -> State:
        """The reference isn't in it: that is the policy at `model.path`."""
        self._parking.restore()
        return {
            "version": STATE_VERSION,
            "seed": self._seed,
            "steps": self._steps,
            **self._policy.state_dict(),
            "algorithm": self._algorithm.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        check_version("the learner's state", state.get("version"), STATE_VERSION)
        self._parking.restore()
        self._algorithm.load_state_dict(state["algorithm"])
        self._policy.load_state_dict(state)
        self._seed, self._steps = state["seed"], state["steps"]

    def save(self, folder: Path) -> None:
        self._parking.restore()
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
    if config.rollout.narrows and not config.rollout.replay_support:
        yield (
            "answers are sampled from the tokens that rollout.top_p and rollout.top_k keep, but "
            "the gradient is that of the softmax over all tokens, so it is biased; "
            "rollout.replay_support=true takes it over the kept ones"
        )
    if config.model.offload and ranks.device.type == "cpu":
        yield "model.offload saves nothing here, as the learner computes on the CPU"
