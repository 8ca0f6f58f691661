"""The driver's handle on one actor, and waiting for actors with a time limit."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rlfuse._user_code import import_paths
from rlfuse.train._placement import Seat
from rlfuse.train._remote._host import Host, Peak, Rendezvous

# Loading a model may take longer than a tight limit on steps allows.
START_SECONDS = 1800.0

# `ps` and Ray's logs show an actor by the name of its class.
_ROLES: dict[str, Any] = {
    role: ray.remote(type(role, (Host,), {})) for role in ("Learner", "Worker")
}


class ActorLostError(RuntimeError):
    """An actor died, hung, or failed in a way that a new one might not."""


def given_up(cause: ActorLostError, restarts: int) -> ChildProcessError:
    return ChildProcessError(f"{cause}, and train.max_restarts={restarts} is used up")


@dataclass(frozen=True)
class Call:
    actor: "Actor"
    result: Any  # a reference; large results stay where they are until someone needs them
    receipt: Any  # a small reference that is ready, or has failed, when `result` is


class Actor:
    def __init__(self, role: str, number: int, seat: Seat) -> None:
        self.name, self.seat = f"{role.lower()} {number}", seat
        self.peak = Peak()
        self._handle = _ROLES[role].options(**seat.options).remote(seat, import_paths())
        self._call = self._handle.call.options(num_returns=2)

    def listen(self) -> tuple[str, int]:
        address: tuple[str, int] = _get(self, self._handle.listen.remote(), START_SECONDS)
        return address

    def start(self, make: Callable[..., Any], peers: int, group: Rendezvous | None = None) -> Call:
        return Call(self, None, self._handle.start.remote(make, peers, group))

    def call(self, function: Callable[..., Any], *args: Any) -> Call:
        return Call(self, *self._call.remote(function, *args))

    def kill(self) -> None:
        ray.kill(self._handle)


def finish(calls: Sequence[Call], seconds: float) -> None:
    """Raise at the first failure: the other ranks of a dead learner would wait for it."""
    for _, error in outcomes(calls, seconds):
        if error:
            raise error


def outcomes(calls: Sequence[Call], seconds: float) -> Iterator[tuple[Call, ActorLostError | None]]:
    """Yield the calls as they end. An error that a new actor would repeat is raised."""
    deadline = time.monotonic() + seconds
    waiting = {call.receipt: call for call in calls}
    while waiting:
        left = max(deadline - time.monotonic(), 0)
        ready = list(waiting) if len(waiting) == 1 else ray.wait(list(waiting), timeout=left)[0]
        call = waiting.pop(ready[0] if ready else next(iter(waiting)))
        try:
            call.actor.peak = _get(call.actor, call.receipt, deadline - time.monotonic())
        except ActorLostError as error:
            yield call, error
        else:
            yield call, None


def fetch(call: Call, seconds: float) -> Any:
    return _get(call.actor, call.result, seconds)


def _get(actor: Actor, reference: Any, seconds: float) -> Any:
    try:
        return ray.get(reference, timeout=max(seconds, 0.1))
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, RuntimeError | RayError):  # as CUDA, NCCL, gloo and vLLM raise
            raise ActorLostError(f"{actor.name} failed: {_first_line(cause)}") from error
        for kind in (ValueError, ImportError):  # messages for the user; Ray's adds a traceback
            if isinstance(cause, kind):
                raise kind(str(cause)) from error
        if isinstance(cause, OSError):
            raise cause from error
        raise
    except TimeoutError:
        raise ActorLostError(f"{actor.name} didn't answer within train.timeout") from None
    except RayError as error:
        raise ActorLostError(f"{actor.name} died ({type(error).__name__})") from error


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
