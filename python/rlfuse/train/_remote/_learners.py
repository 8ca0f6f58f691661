"""The ranks of a learner as one. They stand and fall together."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any

from rlfuse.rollout import Weights
from rlfuse.train._placement import Seat
from rlfuse.train._records import Job, Learner, Update
from rlfuse.train._remote._actor import START_SECONDS, Actor, Call, fetch, finish
from rlfuse.train._remote._host import Rendezvous


class LearnerGroup:
    """Any call raises `ActorLostError` if a rank is lost.

    `take_turn` is given where the samplers share the learners' GPUs, and puts them to sleep.
    """

    def __init__(
        self, job: Job[Any, Any], seats: Sequence[Seat], take_turn: Callable[[], None] | None
    ) -> None:
        self._make, self._timeout = job.make_learner, job.config.train.timeout
        self._take_turn = take_turn
        self.actors = [Actor("Learner", rank, seat) for rank, seat in enumerate(seats)]

    def start(self, peers: int) -> None:
        size, patience = len(self.actors), max(self._timeout, START_SECONDS)
        groups: list[Rendezvous | None] = [None]
        if size > 1:
            address = self.actors[0].listen()
            groups = [
                Rendezvous(address=address, rank=rank, size=size, timeout=patience)
                for rank in range(size)
            ]
        pairs = zip(self.actors, groups, strict=True)
        finish([actor.start(self._make, peers, group) for actor, group in pairs], patience)

    def update(self, experience: Sequence[Any]) -> Update:
        # `weights` comes next, so the learners stay awake.
        update: Update = fetch(self._call(_update, experience), self._timeout)
        return update

    def weights(self) -> Weights:
        """Return a reference, so that the weights never pass through the driver."""
        return self.apply(methodcaller("weights"))

    def save(self, folder: Path) -> None:
        self.apply(methodcaller("save", folder))

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function(learner, *args)` on each rank, for a reference to the first's result."""
        result = self._call(function, *args).result
        if self._take_turn:
            self._call(methodcaller("sleep"))
        return result

    def close(self) -> None:
        for actor in self.actors:
            actor.kill()

    def _call(self, function: Callable[..., Any], *args: Any) -> Call:
        if self._take_turn:
            self._take_turn()
        calls = [actor.call(function, *args) for actor in self.actors]
        finish(calls, self._timeout)
        return calls[0]


def _update(learner: Learner[Any], experience: Sequence[Any]) -> Update:
    return learner.update(experience)
