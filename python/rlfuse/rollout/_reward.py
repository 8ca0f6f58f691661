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
    as_a_reply,
    bleu,
    cache_key,
    equivalent,
    format,
    good_accuracy,
    import_files,
    make_part,
    parse_number,
    suited_to,
    with_reply,
)

_CHECKED_AT_ONCE = 256
_REMEMBERED_ANSWERS = 50_000
_SAMPLED_ANSWERS = 32  # of each split
_SHOWN_FAILURES = 5


@dataclass(frozen=True, kw_only=True)
class Score:
    value: float  # NaN when missing
    error: str | None = None  # why it is missing, without the task's origin
    metrics: Mapping[str, float] = field(default_factory=dict)
    parts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # as `reward_parts`


def make_reward(
    config: RewardSection,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None = None,
) -> "Reward":
    """Return the run's reward, checked against its tasks. `function` replaces `config.name`."""
    import_files(config.files)
    why = None
    if function is None and not config.parts and not config.name:
        config.name, why = default_reward(train, val)
    reward = Reward(function or config.name or None, config.kwargs, config)
    reward.check(train, val, why_chosen=why)
    return reward


def default_reward(*splits: Sequence[Task]) -> tuple[str, str]:
    """Name the built-in reward that suits the tasks, and say why."""
    if all(task.source == GSM8K for task in chain(*splits)):
        return "gsm8k", "the tasks have GSM8K's layout"
    name, why = suited_to(map(ground_truth, chain(*splits)))
    if name != "numeric" and all(map(is_calc_x, chain(*splits))):
        return "calc_x", "the tasks have Calc-X's layout"
    return name, why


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
        self.notes: list[str] = []  # for the user, from `check`
        self.name = " + ".join(
            part.name if part.weight == 1 else f"{part.weight:g} x {part.name}"
            for part in self._parts
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cache = self._new_cache()

    def check(self, *splits: Sequence[Task], why_chosen: str | None = None) -> None:
        """Raise now if a built-in has a bad keyword, or could never reward an answer to a task.

        One that pays few right answers is refused if the user didn't name it, and else noted.
        """
        if why_chosen:
            self.notes.append(f"Chose reward {self.name}: {why_chosen}. reward.name sets another")
        try:
            for index, part in enumerate(self._parts):
                if part.built_in is None:
                    continue
                (score,) = self._run(index, [_probe("1")])
                if score.error is not None:
                    raise ValueError(f"reward {part.name} {score.error}")
                if self._config.check_answers and part.built_in is not format:
                    self._check_readable(index, chain(*splits))
                    if part.built_in is not bleu:  # which pays in part for any overlap
                        self._check_pays(index, _sample(splits), named=why_chosen is None)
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

    def _check_pays(self, index: int, tasks: Sequence[Task], *, named: bool) -> None:
        golds = [ground_truth(task) for task in tasks]
        replies = [as_a_reply(str(gold[0] if isinstance(gold, list) else gold)) for gold in golds]
        scores = self._run(index, list(map(_probe, golds, replies)))
        unpaid = [place for place, score in enumerate(scores) if not score.value > 0]
        if not unpaid:
            return
        task = tasks[unpaid[0]]
        trouble = (
            f"reward {self._parts[index].name} gives nothing for {len(unpaid)} of {len(tasks)} "
            f"sampled right answers as a model would write them, such as {replies[unpaid[0]]!r:.80}"
            f" for {task.answer!r:.60} ({task.origin})"
        )
        if not named and 2 * len(unpaid) >= len(tasks):
            raise ValueError(f"{trouble}; choose a reward with reward.name")
        self.notes.append(f"Warning: {trouble}")

    def _check_readable(self, index: int, tasks: Iterable[Task]) -> None:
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
        if part.built_in not in (equivalent, good_accuracy) or parse_number(task.answer) is None:
            yield task


def _sample(splits: Sequence[Sequence[Task]]) -> list[Task]:
    """Evenly spaced, as files are often sorted by topic."""
    return [
        tasks[place]
        for tasks in splits
        for place in range(0, len(tasks), math.ceil(len(tasks) / _SAMPLED_ANSWERS) or 1)
    ]


def _probe(gold: Any, reply: str = "") -> Arguments:
    return Arguments(data_source="", solution_str=reply, ground_truth=gold, extra_info={})


def _combine(parts: Sequence[Part], scores: Sequence[PartScore]) -> Score:
    """One missing part makes the sum missing: without it, the answer would be ranked wrongly."""
    value, errors, metrics, returned = 0.0, [], {}, {}
    for part, score in zip(parts, scores, strict=True):
        value += part.weight * score.value
        if score.error is not None:
            errors.append(f"reward {part.name} {score.error}")
        known = None if math.isnan(score.value) else score.value
        returned[part.label] = {"score": known, **score.details}
        if len(parts) > 1 and known is not None:
            metrics[f"reward/part/{part.label}"] = known
        for key, x in score.details.items():
            if isinstance(x, int | float) and known is not None:
                metrics[f"reward/part/{part.label}/{key}"] = float(x)
    if any(part.isolated for part in parts):
        metrics["reward/timed_out"] = float(any(score.timed_out for score in scores))
    return Score(value=value, error=errors[0] if errors else None, metrics=metrics, parts=returned)
