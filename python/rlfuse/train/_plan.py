"""Which tasks each step samples and which validate, and what their groups say."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import count
from statistics import fmean

import numpy as np

from rlfuse.data import Task
from rlfuse.rollout import Group, Request, Sampling, Trajectory
from rlfuse.train._job import BY_SOURCE, AttemptSummary, State, Summary

Rollout = Callable[[Sequence[Request]], list[Group]]

_MAX_SOURCES = 100


@dataclass(kw_only=True)
class TaskPlan:
    train: Sequence[Task]
    val: Sequence[Task]
    prompts_per_step: int
    group_size: int
    sampling: Sampling
    seed: int
    shuffle: bool = True
    truncated: str = "score"
    rounds: int = 0  # of dynamic sampling, at most; 0 is none
    retries: int = 0  # more tries for a batch without any reward, as when its server died
    position: int = 0  # how many prompts have been sampled

    def collect(self, rollout: Rollout) -> tuple[list[Group], Summary]:
        """The summary covers all that was sampled, so that leaving groups out doesn't bias it."""
        sampled = self._sample(rollout)
        for _ in range(self.retries):
            if not any(map(_has_reward, sampled)):
                sampled += self._sample(rollout)
        for rounds in count(1):
            groups = dict(enumerate(map(self._trainable, sampled)))
            useful = [number for number, group in groups.items() if _has_contrast(group)]
            if len(useful) >= self.prompts_per_step or rounds >= self.rounds:
                break
            sampled += self._sample(rollout)
        kept, metrics = list(groups), {}
        if self.rounds:
            kept = useful[: self.prompts_per_step]
            metrics = {"sampling/rounds": rounds, "sampling/groups": len(kept)}
        kept = kept or [0]  # with nothing useful, the learner still steps, on a zero gradient
        summary = self._summarize(sampled)
        places, chosen = count(), set(kept)
        attempts = [
            replace(one, place=next(places)) if one.group in chosen else one
            for one in summary.attempts
        ]
        summary = replace(summary, metrics={**summary.metrics, **metrics}, attempts=attempts)
        return [groups[number] for number in kept], summary

    def validate(self, rollout: Rollout, samples: int | None = None) -> Summary:
        temperature = self.sampling.temperature if samples else 0.0
        sampling = replace(self.sampling, temperature=temperature, with_support=False)
        requests = [
            Request(
                task=task,
                count=samples or 1,
                sampling=sampling,
                seed=self.seed << 64 | 1 << 63 | index,
                validating=True,
            )
            for index, task in enumerate(self.val)
        ]
        groups = rollout(requests)
        for _ in range(self.retries):
            if not any(map(_has_reward, groups)):
                groups = rollout(requests)
        summary = summarize(groups)
        return replace(summary, metrics={**summary.metrics, **_by_source(groups)})

    def state_dict(self) -> State:
        return {"position": self.position, "tasks": len(self.train), "val": self._val_digest}

    def load_state_dict(self, state: State) -> None:
        if state["tasks"] != len(self.train):
            raise ValueError(
                f"the run began with {state['tasks']:,} training tasks, but there are now "
                f"{len(self.train):,}; restore the data, or choose a new run.dir"
            )
        if state.get("val", self._val_digest) != self._val_digest:
            raise ValueError(
                "the validation tasks aren't those that the run began with, as when the file that "
                "they are held out of is reordered; restore the data, or choose a new run.dir"
            )
        self.position = state["position"]

    @cached_property
    def _val_digest(self) -> str:
        """Of the prompts in any order, so that a corrected answer doesn't end a run."""
        prompts = sorted(json.dumps(task.prompt, sort_keys=True, default=str) for task in self.val)
        return hashlib.sha256("".join(prompts).encode()).hexdigest()

    def _next_requests(self) -> list[Request]:
        """Each epoch takes every task once, in a new order."""
        requests = []
        for index in range(self.position, self.position + self.prompts_per_step):
            epoch, place = divmod(index, len(self.train))
            if self.shuffle:
                place = int(_order(len(self.train), self.seed, epoch)[place])
            task = self.train[place]
            seed = self.seed << 64 | index
            requests.append(
                Request(task=task, count=self.group_size, sampling=self.sampling, seed=seed)
            )
        self.position += self.prompts_per_step
        return requests

    def _sample(self, rollout: Rollout) -> list[Group]:
        groups = rollout(self._next_requests())
        return [_with_truncated(g, _zeroed) for g in groups] if self.truncated == "zero" else groups

    def _trainable(self, group: Group) -> Group:
        if self.truncated != "drop":
            return group
        return _with_truncated(group, lambda one: replace(one, reward=math.nan, segments=()))

    def _summarize(self, groups: Sequence[Group]) -> Summary:
        summary = summarize(groups)
        if summary.metrics["answer/truncated"] < 0.25:
            return summary
        fate = {"score": "scored as they stand", "zero": "given 0", "drop": "left out"}
        limit = f"rollout.max_new_tokens={self.sampling.max_new_tokens}"
        if any(attempt.transcript for attempt in summary.attempts):
            limit += ", or one on the whole episode"
        note = (
            f"a quarter or more of a step's answers hit a limit ({limit}); they are "
            f"{fate[self.truncated]}"
        )
        return replace(summary, notes=(*summary.notes, note))


def _with_truncated(group: Group, change: Callable[[Trajectory], Trajectory]) -> Group:
    changed = tuple(change(one) if one.truncated else one for one in group.trajectories)
    return replace(group, trajectories=changed)


def _zeroed(trajectory: Trajectory) -> Trajectory:
    if trajectory.error:
        return trajectory
    segments = tuple(replace(segment, rewards=()) for segment in trajectory.segments)
    return replace(trajectory, reward=0.0, segments=segments)


@lru_cache(maxsize=2)
def _order(tasks: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 1]).permutation(tasks)


def summarize(groups: Sequence[Group]) -> Summary:
    """Raise if every reward is missing."""
    answers = [answer for group in groups for answer in group.trajectories]
    rewards = [reward for group in groups for reward in _rewards(group)]
    attempts = [
        _attempt(number, group.task, answer)
        for number, group in enumerate(groups)
        for answer in group.trajectories
    ]
    failed = [attempt for attempt in attempts if attempt.error]
    first_error = f"{failed[0].origin}: {failed[0].error}" if failed else None
    if not rewards:
        cause = first_error or f"{groups[0].task.origin}: the reward was None or NaN"
        raise ValueError(f"every reward of a batch is missing, beginning with {cause}")

    extra = defaultdict(list)
    for answer in answers:
        for name, value in answer.metrics.items():
            extra[name].append(value)
    metrics = {
        **{name: fmean(values) for name, values in extra.items()},
        "reward/mean": fmean(rewards),
        "reward/missing": len(answers) - len(rewards),
        "reward/equal_groups": fmean(not _has_contrast(group) for group in groups),
        "answer/tokens": fmean(one.tokens or 0 for one in attempts),
        "answer/truncated": fmean(answer.truncated for answer in answers),
        "answer/errors": len(failed),
    }
    notes = [f"{len(failed)} of {len(answers)} attempts failed, first {first_error}"]
    return Summary(metrics=metrics, attempts=attempts, notes=notes if failed else ())


def _attempt(number: int, task: Task, answer: Trajectory) -> AttemptSummary:
    *context, last = [
        {name: str(message.get(name, "")) for name in ("role", "content")}
        for message in task.prompt or [{}]
    ]
    return AttemptSummary(
        group=number,
        reward=answer.reward,
        truncated=answer.truncated,
        prompt=last["content"],
        answer=answer.text,
        origin=task.origin,
        error=answer.error,
        transcript=answer.transcript,
        context=context,
        source=task.source,
        ground_truth=str(task.answer),
        tokens=sum(sum(segment.sampled) for segment in answer.segments),
        finish_reason=_finish_reason(answer),
        reward_parts=answer.reward_parts,
    )


def _finish_reason(answer: Trajectory) -> str:
    for name, value in answer.metrics.items():
        if value and name.startswith("episode/") and name.endswith("_limit"):
            return name.removeprefix("episode/")
    if answer.truncated:
        return "length"
    return "error" if answer.error and not answer.segments else "stop"


def _by_source(groups: Sequence[Group]) -> dict[str, float]:
    """The mean reward of each of the largest sources, where there are several."""
    rewards: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        rewards[group.task.source or "unnamed"] += _rewards(group)
    largest = sorted(rewards, key=lambda source: -len(rewards[source]))[:_MAX_SOURCES]
    means = {f"{BY_SOURCE}{x}": fmean(rewards[x]) for x in sorted(largest) if rewards[x]}
    return means if len(rewards) > 1 else {}


def _has_reward(group: Group) -> bool:
    return bool(_rewards(group))


def _has_contrast(group: Group) -> bool:
    """Whether its rewards differ. A group whose rewards don't has no advantages."""
    return len(set(_rewards(group))) > 1


def _rewards(group: Group) -> list[float]:
    return [answer.reward for answer in group.trajectories if math.isfinite(answer.reward)]
