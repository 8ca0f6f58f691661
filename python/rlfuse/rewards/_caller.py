"""Call a reward's parts, in this process or in helper processes that can be timed out."""

import inspect
import math
import pickle
import signal
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from rlfuse._subprocess import Child, ChildEnded, ChildRaised
from rlfuse._user_code import describe_error
from rlfuse.rewards._builtin import equivalent, good_accuracy
from rlfuse.rewards._custom import Arguments, Part, RewardFunction

_LOAD_SECONDS = 900.0  # a reward's file may load a model
_MAX_DEPTH = 8  # a returned dict may hold itself
_PATIENCE = 0.25  # seconds; a function that gets through a batch sooner keeps to one process


@dataclass(frozen=True)
class PartScore:
    value: float = math.nan
    error: str | None = None  # completes "reward NAME ..."
    timed_out: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)  # the rest of a returned dict, as JSON


class Caller:
    """Starts up to `workers` helpers on first use, and again after `close`.

    It is safe to use from several threads. A pickled copy has its own helpers.
    """

    def __init__(self, parts: Sequence[Part], workers: int) -> None:
        self.parts, self._workers = tuple(parts), workers
        self._lock = threading.Lock()
        self._pool: _HelperPool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.parts, self._workers)

    def run(self, index: int, batch: Sequence[Arguments], timeout: float) -> list[PartScore]:
        """Call one part on each of `batch`. Only a call in a helper has the time limit."""
        part = self.parts[index]
        if not part.isolated:
            function = part.load()
            return [
                _call(part, function, {**one, "extra_info": dict(one["extra_info"])})
                for one in batch
            ]
        import cloudpickle

        with self._lock:
            if self._pool is None:
                isolated = {place: one for place, one in enumerate(self.parts) if one.isolated}
                self._pool = _HelperPool(isolated, self._workers)
                weakref.finalize(self, self._pool.close)
            pool = self._pool
        results: list[Future[PartScore]] = [Future() for _ in batch]
        calls = []
        for arguments, result in zip(batch, results, strict=True):
            try:
                calls.append(_QueuedCall(index, cloudpickle.dumps(arguments), timeout, result))
            except Exception as error:  # a task's columns can hold anything
                cause = describe_error(error)
                result.set_result(PartScore(error=f"can't be sent the task: {cause}"))
        pool.run(calls)
        return [result.result() for result in results]

    def close(self) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


def _call(part: Part, function: RewardFunction, arguments: Arguments) -> PartScore:
    try:
        result = function(**arguments, **part.kwargs)
        if inspect.iscoroutine(result):
            import asyncio  # slow to import, and seldom needed

            result = asyncio.run(result)
        return _read_result(result)
    except Exception as error:
        plain = part.built_in is not None and isinstance(error, ValueError)
        return PartScore(error=f"failed: {error if plain else describe_error(error)}")


def _read_result(result: Any) -> PartScore:
    named = result if isinstance(result, Mapping) else {}
    value = named.get("score", result)
    details = {str(name): _plain(x) for name, x in named.items() if name != "score"}
    if value is None:
        return PartScore(details=details)
    if isinstance(value, str) or not hasattr(value, "__float__") or math.isinf(value):
        return PartScore(
            error=f"must return a number (finite), None or a dict with 'score', got {result!r:.60}"
        )
    return PartScore(float(value), details=details)


def _plain(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """As JSON holds it, so that any process can load it. Other objects become their text."""
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        value = value.tolist()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if depth and isinstance(value, Mapping):
        return {str(name): _plain(x, depth - 1) for name, x in value.items()}
    if depth and isinstance(value, list | tuple | set):
        return [_plain(x, depth - 1) for x in value]
    return str(value)


class _LoadedParts:
    """What a helper holds."""

    def __init__(self, parts: Mapping[int, Part]) -> None:
        self._parts = {index: (part, part.load()) for index, part in parts.items()}
        if any(part.built_in in (equivalent, good_accuracy) for part in parts.values()):
            equivalent("", "$x$", "x + 1")  # sympy's imports aren't the first answer's time

    def call(self, index: int, arguments: bytes) -> PartScore:
        return _call(*self._parts[index], pickle.loads(arguments))


@dataclass(frozen=True)
class _QueuedCall:
    index: int
    arguments: bytes
    timeout: float
    result: Future[PartScore]


@dataclass(eq=False)
class _Helper:
    """A process, replaced when it ends, and the thread that feeds it."""

    thread: threading.Thread = field(init=False)
    child: Child | None = None
    ready: bool = False


class _HelperPool:
    """One helper at first, and more once calls have to wait."""

    def __init__(self, parts: Mapping[int, Part], size: int) -> None:
        self._parts, self._size = parts, size
        self._changed = threading.Condition()
        self._waiting: deque[_QueuedCall] = deque()
        self._helpers: list[_Helper] = []
        self._closed = False

    def run(self, calls: Sequence[_QueuedCall]) -> None:
        """Wait for their results. The wait is bounded, since every load and every call is."""
        with self._changed:
            self._waiting += calls
            self._changed.notify_all()
        pending, loaded = {call.result for call in calls}, False
        while pending:
            loaded = self._add_helpers(grow=loaded)
            pending = wait(pending, _PATIENCE).not_done

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            helpers = list(self._helpers)
        for helper in helpers:
            if helper.child is not None:
                helper.child.hang_up()
        for helper in helpers:
            if helper.thread is not threading.current_thread():
                helper.thread.join(10)

    def _add_helpers(self, grow: bool) -> bool:
        """Return whether every helper has loaded."""
        with self._changed:
            if self._closed:
                self._fail_waiting("was closed before it was called")
            wanted = min(self._size, len(self._helpers) + len(self._waiting)) if grow else 1
            while self._waiting and len(self._helpers) < wanted:
                helper = _Helper()
                helper.thread = threading.Thread(target=self._feed, args=(helper,), daemon=True)
                helper.thread.start()
                self._helpers.append(helper)
            return all(helper.ready for helper in self._helpers)

    def _feed(self, helper: _Helper) -> None:
        failure = None
        try:
            while self._await_work():
                if helper.child is None or not helper.child.alive:
                    self._start(helper)
                elif call := self._take():
                    _answer(call, helper.child)
        except ChildRaised as error:
            failure = f"failed to load: {error}"
        except ChildEnded as error:
            failure = _describe_end(error)
        except TimeoutError:
            failure = f"failed to load within {_LOAD_SECONDS:g} s"
        except Exception as error:  # the system is out of processes or files
            failure = f"got no process to run in: {error}"
        finally:
            if helper.child is not None:
                helper.child.stop()
            # Where only some copies of a function load, as when a GPU fills up, those do the work.
            with self._changed:
                self._helpers.remove(helper)
                self._size = len(self._helpers) or self._size
                if failure is not None and not self._helpers:
                    self._fail_waiting(failure)

    def _start(self, helper: _Helper) -> None:
        helper.ready = False
        if helper.child is not None:
            helper.child.stop()
        helper.child = Child.spawn()
        if not self._closed:  # or `close` may have missed this child
            helper.child.load(_LoadedParts, self._parts, timeout=_LOAD_SECONDS)
            helper.ready = True

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return not self._closed

    def _take(self) -> _QueuedCall | None:
        with self._changed:
            return self._waiting.popleft() if self._waiting else None

    def _fail_waiting(self, error: str) -> None:
        while self._waiting:
            self._waiting.popleft().result.set_result(PartScore(error=error))


def _answer(call: _QueuedCall, child: Child) -> None:
    try:
        score = child.call("call", call.index, call.arguments, timeout=call.timeout)
    except TimeoutError as error:
        score = PartScore(error=f"{error} (reward.timeout)", timed_out=True)
    except ChildEnded as error:
        score = PartScore(error=_describe_end(error))
    except ChildRaised as error:
        score = PartScore(error=f"failed to receive its arguments: {error}")
    except BaseException as error:  # or its caller would wait for ever
        call.result.set_exception(error)
        raise
    call.result.set_result(score)


def _describe_end(error: ChildEnded) -> str:
    code = error.status or 0
    return f"ended its process ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"
