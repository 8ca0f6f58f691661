"""Gather the prompts of callers that each go at their own pace, and sample them together."""

import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from rlfuse.rollout._records import Completion, Prompt, Sampler, Sampling

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class BatchFailedError(Exception):
    """Answering the batch raised, in the thread that serves."""


class BatcherClosedError(Exception):
    """Nobody serves any longer."""


class Batcher(Generic[_Item, _Result]):
    """Any thread submits, and one thread serves.

    A batch is complete when every caller is in it and `tick` seconds brought nothing more. While a
    caller is busy elsewhere, it waits `patience` seconds for each next item, and `longest` in all.
    """

    def __init__(self, *, patience: float, longest: float = math.inf, tick: float = 0.02) -> None:
        self._patience, self._longest, self._tick = patience, longest, tick
        self._waiting: queue.SimpleQueue[tuple[_Item, Future[_Result]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, item: _Item) -> Future[_Result]:
        """An item whose future is cancelled in time is left out of its batch."""
        future: Future[_Result] = Future()
        with self._lock:
            if self._closed:
                future.set_exception(BatcherClosedError())
            else:
                self._waiting.put((item, future))
        return future

    def serve(
        self,
        answer: Callable[[Sequence[_Item]], Sequence[_Result | Exception]],
        callers: Callable[[], int],
    ) -> None:
        """Answer one batch, if an item comes within a tick. `callers` counts who may submit.

        An exception among the answers is raised to that item's caller alone.
        """
        batch: list[tuple[_Item, Future[_Result]]] = []
        try:
            self._gather(batch, callers)
            results = answer([item for item, _ in batch]) if batch else []
        except BaseException as error:
            for _, future in batch:
                future.set_exception(BatchFailedError(f"sampling failed: {error!r}"))
            raise
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        while not self._waiting.empty():
            if (future := self._waiting.get()[1]).set_running_or_notify_cancel():
                future.set_exception(BatcherClosedError())

    def _gather(
        self, batch: list[tuple[_Item, Future[_Result]]], callers: Callable[[], int]
    ) -> None:
        start = last = time.monotonic()
        while time.monotonic() - start < self._longest or not self._waiting.empty():
            try:
                item, future = self._waiting.get(timeout=self._tick)
                if future.set_running_or_notify_cancel():
                    batch.append((item, future))
                last = time.monotonic()
            except queue.Empty:
                quiet = time.monotonic() - last
                if not batch or len(batch) >= callers() or quiet > self._patience:
                    return


def sample_together(
    sampler: Sampler, prompts: Sequence[tuple[Prompt, Sampling]]
) -> list[list[Completion]]:
    """Return each prompt's completions. The batches don't depend on the order of arrival."""

    def rank(index: int) -> tuple[int, tuple[int, ...], int]:
        # Equal prompts then share a batch and its work, and unequal ones need little padding.
        prompt, _ = prompts[index]
        return len(prompt.tokens), tuple(prompt.tokens), prompt.seed

    batches: dict[Sampling, list[int]] = defaultdict(list)
    for index in sorted(range(len(prompts)), key=rank):
        batches[prompts[index][1]].append(index)
    results: dict[int, list[Completion]] = {}
    for sampling, batch in batches.items():
        sampled = sampler.sample([prompts[index][0] for index in batch], sampling)
        results.update(zip(batch, sampled, strict=True))
    return [results[index] for index in range(len(prompts))]
