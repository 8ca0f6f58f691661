"""Ctrl-C, SIGTERM and a closed terminal, held back while a step is half done."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self._deferring = self._pressed = False
        self.received = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Within, the signals raise `KeyboardInterrupt`. Only the main thread gets signals."""
        signals = []
        if threading.current_thread() is threading.main_thread():
            signals = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
                signals.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a first signal until the end. A second one gets through."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self.received:
            raise KeyboardInterrupt

    def _receive(self, number: int, _: Any) -> None:
        is_first, self.received = not self.received, True
        # A hangup comes twice, or with a SIGTERM at logout, in any order. None means "at once".
        is_press = number != signal.SIGHUP
        at_once, self._pressed = is_press and self._pressed, is_press or self._pressed
        if is_first:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping, after saving. Press Ctrl-C again to stop at once.\n")
        if at_once or (is_first and not self._deferring):
            raise KeyboardInterrupt


@contextmanager
def hangups_blocked() -> Iterator[None]:
    """Processes started within never get a closed terminal's signal, so they last for the save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
