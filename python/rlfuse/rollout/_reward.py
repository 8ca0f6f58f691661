"""Score a task's answers: the weighted sum of reward functions, behind a cache."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from rlfuse.config import (
    BUILT_IN_TIMEOUT,
    DEFAULT_CACHE_SIZE,
    DEFAULT_WORKERS,
    OWN_TIMEOUT,
    RewardSection,
    read_parts,
)
from rlfuse.data import GSM8K, Task, ground_truth, is_calc_x
from rlfuse.rewards import (
    Arguments,
    Cache,
    Caller,
    Part,
    PartScore,
    ReplyParts,
    RewardFunction,
    cache_key,
    format,
    good_accuracy,
    import_files,
    make_part,
    parse_number,
    with_reply,
)

_CHECKED_AT_ONCE = 256
_REMEMBERED_ANSWERS = 50_000
_SHOWN_FAILURES = 5


@dataclass(frozen=True, kw_only=True)
class Score:
    value: float  # NaN when missing
    error: str | None = None  # why it is missing, without the task's origin
    metrics: Mapping[str, float] = field(default_factory=dict)


def make_reward(
    config: RewardSection,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None = None,
) -> "Reward":
    """Return the run's reward, checked against its tasks. `function` replaces `config.name`."""
    import_files(config.files)
    if function is None and not config.parts:
        config.name = config.name or default_reward(train, val)
    reward = Reward(function or config.name or None, config.kwargs, config)
    reward.check(train, val)
    return reward


def default_reward(*splits: Sequence[Task]) -> str:
    """Name the built-in reward that suits most of the tasks."""
    if all(task.source == GSM8K for tasks in splits for task in tasks):
        return "gsm8k"
    count = sum(map(len, splits))
    numbers = sum(parse_number(task.answer) is not None for tasks in splits for task in tasks)
    if numbers < count and all(is_calc_x(task) for tasks in splits for task in tasks):
        return "calc_x"
    return "numeric" if 2 * numbers >= count else "exact"


class Reward:
    """`spec`, which is a name, `file.py:function` or a function, plus `config.parts`.

    It is safe to use from several threads. A pickled copy has its own helpers and cache.
    """

    def __init__(
        self,
        spec: str | RewardFunction | None,
        kwargs: Mapping[str, Any] | None = None,
        config: RewardSection | None = None,
    ) -> None:
        self._config = config = config or RewardSection()
        self._parts = _make_parts(spec, kwargs or {}, config)
        _reject_idle_keys(self._parts, config)
        self._caller = Caller(self._parts, config.workers or DEFAULT_WORKERS)
        self._cache = self._new_cache()
        self.name = " + ".join(
            part.name if part.weight == 1 else f"{part.weight:g} x {part.name}"
            for part in self._parts
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cache = self._new_cache()

    def check(self, *splits: Sequence[Task]) -> None:
        """Raise now if a built-in has a bad keyword, or could never reward an answer to a task."""
        try:
            for index, part in enumerate(self._parts):
                if part.built_in is not None:
                    self._check_built_in(index, chain(*splits))
        finally:
            self.close()  # the driver scores nothing

    def score(
        self, answers: Sequence[tuple[Task, str]], parts: Sequence[ReplyParts] | None = None
    ) -> list[Score]:
        """Score each task's reply, given as text and, where its tokens were parsed, as `parts`.

        The text has the tags that are special tokens, but no end or padding token. An answer whose
        reward raises, times out or ends its process gets a missing score.
        """
        batch = [
            Arguments(
                data_source=task.source,
                solution_str=answer,
                ground_truth=ground_truth(task),
                extra_info=with_reply(task.extra, parts[place]) if parts else dict(task.extra),
            )
            for place, (task, answer) in enumerate(answers)
        ]
        return self._compute(batch) if self._cache is None else self._recall(batch, self._cache)

    def close(self) -> None:
        self._caller.close()

    def __call__(self, task: Task, answer: str) -> float:
        """Return one answer's reward, or NaN where the function gives None. Raise if it fails."""
        (score,) = self.score([(task, answer)])
        if score.error is not None:
            raise ValueError(f"{task.origin}: {score.error}")
        return score.value

    def _run(self, index: int, batch: Sequence[Arguments]) -> list[PartScore]:
        usual = BUILT_IN_TIMEOUT if self._parts[index].built_in else OWN_TIMEOUT
        return self._caller.run(index, batch, self._config.timeout or usual)

    def _check_built_in(self, index: int, tasks: Iterable[Task]) -> None:
        part = self._parts[index]
        (score,) = self._run(index, [_probe("1")])
        if score.error is not None:
            raise ValueError(f"reward {part.name} {score.error}")
        if not self._config.check_answers or part.built_in is format:
            return
        if failures := list(islice(self._unreadable(index, tasks), _SHOWN_FAILURES + 1)):
            failures[_SHOWN_FAILURES:] = ["..."] if len(failures) > _SHOWN_FAILURES else []
            advice = "Correct such rows, or give them no reward with reward.check_answers=false"
            raise ValueError("\n".join([*failures, advice]))

    def _unreadable(self, index: int, tasks: Iterable[Task]) -> Iterator[str]:
        part = self._parts[index]
        doubtful = _doubtful(part, tasks)
        while batch := list(islice(doubtful, _CHECKED_AT_ONCE)):
            scores = self._run(index, [_probe(ground_truth(task)) for task in batch])
            for task, score in zip(batch, scores, strict=True):
                if score.error is not None:
                    yield f"{task.origin}: reward {part.name} {score.error}"

    def _new_cache(self) -> Cache[Score] | None:
        policy, size = self._config.cache, self._config.cache_size or DEFAULT_CACHE_SIZE
        return None if policy is None else Cache(policy, size, self._config.cache_ttl)

    def _recall(self, batch: Sequence[Arguments], cache: Cache[Score]) -> list[Score]:
        """Equal answers within a batch are computed once too. One without a key has its place."""
        keys = [cache_key(arguments) or place for place, arguments in enumerate(batch)]
        known: dict[bytes | int, Score] = {
            key: hit for key in keys if isinstance(key, bytes) and (hit := cache.get(key))
        }
        new = {key: place for place, key in enumerate(keys) if key not in known}
        computed = self._compute([batch[place] for place in new.values()])
        for key, score in zip(new, computed, strict=True):
            known[key] = score
            if isinstance(key, bytes) and not math.isnan(score.value):
                cache.put(key, score)
        scores = []
        for place, key in enumerate(keys):
            score = known[key]
            is_hit = new.get(key) != place and not math.isnan(score.value)
            metrics = {**score.metrics, "reward/cache_hit_rate": float(is_hit)}
            scores.append(replace(score, metrics=metrics))
        return scores

    def _compute(self, batch: Sequence[Arguments]) -> list[Score]:
        by_part = [self._run(index, batch) for index in range(len(self._parts))]
        return [_combine(self._parts, scores) for scores in zip(*by_part, strict=True)]


def _make_parts(
    spec: str | RewardFunction | None, kwargs: Mapping[str, Any], config: RewardSection
) -> list[Part]:
    if spec is None and kwargs:
        raise ValueError("reward.kwargs are for reward.name; a part has reward.parts.LABEL.kwargs")
    isolate = None if config.workers is None and config.timeout is None else config.workers != 0
    parts = [] if spec is None else [make_part(spec, kwargs, isolate=isolate)]
    for label, part in read_parts(config).items():
        if parts and label == parts[0].label:
            raise ValueError(f"reward.parts.{label} has the label of reward.name; keep one of them")
        parts.append(
            make_part(part.name, part.kwargs, isolate=isolate, label=label, weight=part.weight)
        )
    return parts


def _reject_idle_keys(parts: Sequence[Part], config: RewardSection) -> None:
    if (config.timeout or config.workers) and not any(part.isolated for part in parts):
        raise ValueError(
            f"reward.{'timeout' if config.timeout else 'workers'} would do nothing: reward "
            f"{parts[0].name} is quick, and the rollout worker calls it itself"
        )
    if not config.check_answers and not any(part.built_in for part in parts):
        raise ValueError("reward.check_answers is for built-in rewards only")


def _doubtful(part: Part, tasks: Iterable[Task]) -> Iterator[Task]:
    """Skip the answers already seen, and plain numbers where math-verify would take long."""
    seen: set[str] = set()
    for task in tasks:
        if not task.answer:
            raise ValueError(
                f"{task.origin}: no answer for reward {part.name} to compare with. Name the "
                f"column with data.answer_key (the row has {list(task.extra)}), or set "
                "reward.name=file.py:function"
            )
        if task.answer in seen:
            continue
        if len(seen) < _REMEMBERED_ANSWERS and len(task.answer) < 100:
            seen.add(task.answer)
        if part.built_in is not good_accuracy or parse_number(task.answer) is None:
            yield task


def _probe(gold: Any) -> Arguments:
    return Arguments(data_source="", solution_str="", ground_truth=gold, extra_info={})


def _combine(parts: Sequence[Part], scores: Sequence[PartScore]) -> Score:
    """One missing part makes the sum missing: without it, the answer would be ranked wrongly."""
    value, errors, metrics = 0.0, [], {}
    for part, score in zip(parts, scores, strict=True):
        value += part.weight * score.value
        if score.error is not None:
            errors.append(f"reward {part.name} {score.error}")
        if len(parts) > 1 and not math.isnan(score.value):
            metrics[f"reward/part/{part.label}"] = score.value
        metrics |= {f"reward/part/{part.label}/{key}": x for key, x in score.details.items()}
    if any(part.isolated for part in parts):
        metrics["reward/timed_out"] = float(any(score.timed_out for score in scores))
    return Score(value=value, error=errors[0] if errors else None, metrics=metrics)
