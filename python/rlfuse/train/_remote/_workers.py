"""Many rollout workers as one. A worker that is lost is replaced, and its requests are redone."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any

from rlfuse.rollout import RolloutWorker, Weights
from rlfuse.train._placement import Seat
from rlfuse.train._records import Job
from rlfuse.train._remote._actor import (
    START_SECONDS,
    Actor,
    ActorLostError,
    fetch,
    finish,
    given_up,
    outcomes,
)

_CLOSE_SECONDS = 10.0


class WorkerPool:
    def __init__(
        self, job: Job[Any, Any], seats: Sequence[Seat], peers: int, say: Callable[[str], None]
    ) -> None:
        self._make, self._config = job.make_worker, job.config.train
        self._peers, self._say = peers, say
        self._weights: Weights = None
        self._asleep = self._closed = False
        self.replaced = 0
        self.actors = [Actor("Worker", n, seat) for n, seat in enumerate(seats)]
        self._starting = [actor.start(self._make, peers) for actor in self.actors]

    def wait_until_started(self) -> None:
        finish(self._starting, max(self._config.timeout, START_SECONDS))

    def rollout(self, requests: Sequence[Any]) -> list[Any]:
        if self._asleep:
            self.load_weights(self._weights)
        size = max(math.ceil(len(requests) / len(self.actors)), 1)
        shares = [requests[start : start + size] for start in range(0, len(requests), size)]
        results = self._each(_rollout, {n: (share,) for n, share in enumerate(shares)})
        return [result for n in range(len(shares)) for result in results[n]]

    def load_weights(self, weights: Weights) -> None:
        self._weights, self._asleep = weights, False
        self._each(_load_weights, dict.fromkeys(range(len(self.actors)), (weights,)))

    def sleep(self) -> None:
        if not self._asleep:
            self._each(methodcaller("sleep"), dict.fromkeys(range(len(self.actors)), ()))
            self._asleep = True

    def close(self) -> None:
        self._closed = True
        try:
            with suppress(Exception):  # a dead or busy worker's children end with it
                finish([actor.call(methodcaller("close")) for actor in self.actors], _CLOSE_SECONDS)
        finally:
            for actor in self.actors:
                actor.kill()

    def _each(
        self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, Any]:
        """Call `function` on the workers with these numbers, until each has answered."""
        results: dict[int, Any] = {}
        lost: dict[int, ActorLostError] = {}
        for _ in range(self._config.max_restarts + 1):
            for number, cause in list(lost.items()):
                if self._closed:
                    raise cause
                self._say(f"Replacing a worker and redoing its tasks: {cause}")
                try:
                    self._replace(number)
                    del lost[number]
                except ActorLostError as failure:
                    lost[number] = failure
            todo = {self.actors[n]: n for n in arguments if n not in results and n not in lost}
            calls = [actor.call(function, *arguments[n]) for actor, n in todo.items()]
            for call, error in outcomes(calls, self._config.timeout):
                try:
                    if error:
                        raise error
                    results[todo[call.actor]] = fetch(call, self._config.timeout)
                except ActorLostError as failure:
                    lost[todo[call.actor]] = failure
            if not lost:
                return results
        raise given_up(next(iter(lost.values())), self._config.max_restarts)

    def _replace(self, number: int) -> None:
        old = self.actors[number]
        old.kill()
        new = self.actors[number] = Actor("Worker", number, old.seat)
        self.replaced += 1
        finish([new.start(self._make, self._peers)], max(self._config.timeout, START_SECONDS))
        if self._weights is not None:
            finish([new.call(_load_weights, self._weights)], self._config.timeout)


def _rollout(worker: RolloutWorker[Any, Any], requests: Sequence[Any]) -> list[Any]:
    return worker.rollout(requests)


def _load_weights(worker: RolloutWorker[Any, Any], weights: Weights) -> None:
    worker.load_weights(weights)
