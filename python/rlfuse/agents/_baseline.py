"""A dry run, for debugging an agent."""

import asyncio
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlfuse.agents._adapters import verdict
from rlfuse.agents._algorithm import Algorithm, Dataset, required
from rlfuse.agents._checks import choice, whole
from rlfuse.agents._records import FINISHED, WAITING, Rollout, Span
from rlfuse.agents._store import pauses

_VALUE_CHARS = 500


@dataclass
class _Tally:
    rollouts: int = 0
    rewarded: int = 0
    total: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.rewarded if self.rewarded else math.nan


class Baseline(Algorithm):
    """Run every task and print what happened. `fit` returns the mean reward by mode.

    Without a `val_dataset`, the first `train_split` of the tasks run as "train" and the rest as
    "val". At most `max_queue_length` rollouts wait for a worker. `span_verbosity` is "none",
    "keys" or "key_values".
    """

    def __init__(
        self,
        *,
        n_epochs: int = 1,
        train_split: float = 0.5,
        max_queue_length: int = 4,
        span_verbosity: str = "keys",
    ) -> None:
        if not 0 <= train_split <= 1:
            raise ValueError(f"train_split must be from 0 to 1, got {train_split!r}")
        self._n_epochs = whole("n_epochs", n_epochs)
        self._train_split = train_split
        self._max_queue_length = whole("max_queue_length", max_queue_length)
        self._verbosity = choice("span_verbosity", span_verbosity, ("none", "keys", "key_values"))

    def _prepare(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> None:
        if val_dataset is None or not len(val_dataset):
            required("train_dataset", train_dataset, self)

    async def run(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> Any:
        tallies: dict[str, _Tally] = {}
        unfinished: list[str] = []
        for _ in range(self._n_epochs):
            for mode, task in self._tasks(train_dataset, val_dataset):
                pause = pauses()
                while await self._collect(unfinished, tallies) >= self._max_queue_length:
                    await asyncio.sleep(next(pause))
                unfinished.append((await self.store.enqueue_rollout(task, mode)).rollout_id)
        pause = pauses()
        while unfinished:
            await asyncio.sleep(next(pause))
            await self._collect(unfinished, tallies)
        for mode, tally in sorted(tallies.items()):
            rewarded = f"{tally.rewarded} of {tally.rollouts} rollouts"
            print(f"{mode}: mean reward {tally.mean:.4g} over {rewarded}")
        return {mode: tally.mean for mode, tally in sorted(tallies.items())}

    def _tasks(self, train: Dataset | None, val: Dataset | None) -> Iterator[tuple[str, Any]]:
        train = () if train is None else train
        cut = len(train) if val is not None else int(len(train) * self._train_split + 0.5)
        for index in range(len(train)):
            yield "train" if index < cut else "val", train[index]
        if val is not None:
            yield from (("val", val[index]) for index in range(len(val)))

    async def _collect(self, unfinished: list[str], tallies: dict[str, _Tally]) -> int:
        """Report and drop the rollouts that have finished. Return how many wait for a worker."""
        rollouts = await self.store.query_rollouts(rollout_ids=unfinished)
        for rollout in rollouts:
            if rollout.status in FINISHED:
                unfinished.remove(rollout.rollout_id)
                await self._report(rollout, tallies.setdefault(str(rollout.mode), _Tally()))
        return sum(rollout.status in WAITING for rollout in rollouts)

    async def _report(self, rollout: Rollout, tally: _Tally) -> None:
        spans = await self.store.query_spans(rollout.rollout_id, "latest")
        reward, error = verdict(rollout, spans)
        tally.rollouts += 1
        tally.rewarded += reward is not None
        tally.total += reward or 0.0
        result = error or f"reward {reward:.4g}"
        print(f"{rollout.mode} {_short(rollout.input, 60)}: {rollout.status}, {result}")
        if self._verbosity != "none":
            for span in spans:
                print(f"  {self._describe(span)}")
        lack = getattr(self.adapter.adapt(rollout, spans), "error", None)
        if lack and not error:
            print(f"  nothing to learn from: {lack}")

    def _describe(self, span: Span) -> str:
        parts = list(span.attributes)
        if self._verbosity == "key_values":
            parts = [f"{key}={_short(span.attributes[key], _VALUE_CHARS)}" for key in parts]
        failure = f" failed: {span.error}" if span.error else ""
        return f"{span.name}({', '.join(parts)}){failure}"


def _short(value: Any, limit: int) -> str:
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else text[: limit - 3] + "..."
