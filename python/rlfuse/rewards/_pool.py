"""Spread calls over helper processes: one at first, and more once calls have to wait."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from rlfuse.rewards._calls import Outcome
from rlfuse.rewards._helper import Helper

_PATIENCE = 0.25  # seconds; a function that gets through a batch sooner keeps to one process


@dataclass(frozen=True)
class Call:
    request: bytes
    seconds: float
    result: Future[Outcome] = field(default_factory=Future)


@dataclass(eq=False)
class _Lane:
    """A thread and the helper that it feeds."""

    thread: threading.Thread | None = None
    helper: Helper | None = None
    ready: bool = False


class Pool:
    """Safe to use from several threads."""

    def __init__(self, parts: bytes, size: int) -> None:
        self._parts, self._size = parts, size
        self._changed = threading.Condition()
        self._waiting: deque[Call] = deque()
        self._lanes: list[_Lane] = []
        self._closed = False

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        """The wait is bounded, since every load and every call is."""
        with self._changed:
            self._waiting += calls
            self._changed.notify_all()
        pending, busy = {call.result for call in calls}, False
        while pending:
            busy = self._staff(grow=busy)
            pending = wait(pending, _PATIENCE).not_done
        return [call.result.result() for call in calls]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            lanes = list(self._lanes)
        for lane in lanes:
            if lane.helper is not None:
                lane.helper.hang_up()
        for lane in lanes:
            if lane.thread is not None and lane.thread is not threading.current_thread():
                lane.thread.join(10)

    def _staff(self, grow: bool) -> bool:
        """Start lanes as needed. Return whether every helper has loaded."""
        with self._changed:
            if self._closed:
                self._fail_waiting(Outcome(error="was closed before it was called"))
            wanted = min(self._size, len(self._lanes) + len(self._waiting)) if grow else 1
            while self._waiting and len(self._lanes) < wanted:
                lane = _Lane()
                lane.thread = threading.Thread(target=self._drive, args=(lane,), daemon=True)
                lane.thread.start()
                self._lanes.append(lane)
            return all(lane.ready for lane in self._lanes)

    def _drive(self, lane: _Lane) -> None:
        failure = None
        try:
            while failure is None and self._await_work():
                if lane.helper is None or not lane.helper.alive:
                    failure = self._start(lane)
                elif call := self._take():
                    _answer(call, lane.helper)
        except Exception as error:  # the system is out of processes or files
            failure = Outcome(error=f"got no process to run in: {error}")
        finally:
            if lane.helper is not None:
                lane.helper.stop()
            self._retire(lane, failure)

    def _start(self, lane: _Lane) -> Outcome | None:
        """Return the failure, if any."""
        lane.ready = False
        if lane.helper is not None:
            lane.helper.stop()
        lane.helper = Helper()
        if self._closed:
            return None
        loaded = lane.helper.load(self._parts)
        lane.ready = loaded.error is None
        return None if lane.ready else loaded

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return not self._closed

    def _take(self) -> Call | None:
        with self._changed:
            return self._waiting.popleft() if self._waiting else None

    def _retire(self, lane: _Lane, failure: Outcome | None) -> None:
        """Where only some copies of a function load, as when a GPU fills up, those do the work."""
        with self._changed:
            self._lanes.remove(lane)
            self._size = len(self._lanes) or self._size
            if failure is not None and not self._lanes:
                self._fail_waiting(failure)

    def _fail_waiting(self, failure: Outcome) -> None:
        while self._waiting:
            self._waiting.popleft().result.set_result(failure)


def _answer(call: Call, helper: Helper) -> None:
    try:
        call.result.set_result(helper.call(call.request, call.seconds))
    except BaseException as error:  # or its caller would wait for ever
        call.result.set_exception(error)
        raise
