"""Call a reward's parts, each in this process or in a helper."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from rlfuse._user_code import describe_error
from rlfuse.config import BUILT_IN_TIMEOUT, DEFAULT_WORKERS, OWN_TIMEOUT
from rlfuse.rewards._calls import Arguments, Outcome, call
from rlfuse.rewards._parts import Part
from rlfuse.rewards._pool import Call, Pool


class Caller:
    """Starts its helpers on first use, and again after `close`. A pickled copy has its own."""

    def __init__(self, parts: Sequence[Part], workers: int | None, timeout: float | None) -> None:
        self.parts = tuple(parts)
        self._workers, self._timeout = workers, timeout
        self._lock = threading.Lock()
        self._pool: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.parts, self._workers, self._timeout)

    def run(self, index: int, batch: Sequence[Arguments]) -> list[Outcome]:
        """Call one part on each of `batch`."""
        part = self.parts[index]
        if not part.isolated:
            function = part.load()
            return [call(function, part.kwargs, _own_copy(arguments)) for arguments in batch]
        seconds = self._timeout or (BUILT_IN_TIMEOUT if part.built_in else OWN_TIMEOUT)
        calls = [_prepare(index, arguments, seconds) for arguments in batch]
        self._started().run([one for one in calls if not one.result.done()])
        return [one.result.result() for one in calls]

    def close(self) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _started(self) -> Pool:
        with self._lock:
            if self._pool is None:
                isolated = {index: part for index, part in enumerate(self.parts) if part.isolated}
                self._pool = Pool(_dumps(isolated), self._workers or DEFAULT_WORKERS)
                weakref.finalize(self, self._pool.close)
            return self._pool


def _own_copy(arguments: Arguments) -> Arguments:
    return {**arguments, "extra_info": dict(arguments["extra_info"])}


def _prepare(index: int, arguments: Arguments, seconds: float) -> Call:
    try:
        return Call(_dumps((index, arguments)), seconds)
    except Exception as error:  # a task's columns can hold anything
        failed = Call(b"", seconds)
        failed.result.set_result(Outcome(error=f"can't be sent the task: {describe_error(error)}"))
        return failed


def _dumps(value: Any) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value))
