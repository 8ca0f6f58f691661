"""Gather the calls that arrive together, for one thread to answer as a batch."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from rlfuse.agents._engine import Call
from rlfuse.agents._wire import ChatAnswer, Refusal

_TICK = 0.02
_QUIET = 0.2  # without a new call, while some agent is still busy with something else
_LONGEST = 2.0

_Waiting = tuple[Call, Future[ChatAnswer]]


class CallQueue:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    async def ask(self, call: Call) -> ChatAnswer:
        future: Future[ChatAnswer] = Future()
        with self._lock:
            if self._closed:
                raise _gone()
            self._waiting.put((call, future))
        return await asyncio.wrap_future(future)

    def serve(
        self,
        answer: Callable[[Sequence[Call]], Sequence[ChatAnswer | Refusal]],
        callers: Callable[[], int],
    ) -> None:
        """Answer one batch, if a call comes soon. `callers` counts the agents that may call."""
        batch: list[_Waiting] = []
        try:
            self._gather(batch, callers)
            results = answer([call for call, _ in batch]) if batch else []
        except BaseException as error:
            for _, future in batch:
                future.set_exception(Refusal(500, f"sampling failed: {error!r}"))
            raise
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Refusal):
                future.set_exception(result)
            else:
                future.set_result(result)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        while not self._waiting.empty():
            if (future := self._waiting.get()[1]).set_running_or_notify_cancel():
                future.set_exception(_gone())

    def _gather(self, batch: list[_Waiting], callers: Callable[[], int]) -> None:
        start = last = time.monotonic()
        while time.monotonic() - start < _LONGEST or not self._waiting.empty():
            try:
                call, future = self._waiting.get(timeout=_TICK)
                if future.set_running_or_notify_cancel():  # its agent is still waiting
                    batch.append((call, future))
                last = time.monotonic()
            except queue.Empty:
                if not batch or len(batch) >= callers() or time.monotonic() - last > _QUIET:
                    return


def _gone() -> Refusal:
    return Refusal(410, "the model is no longer served")
