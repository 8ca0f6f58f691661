"""Ctrl-C and SIGTERM, held back while a step is half done."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self._deferring = False
        self.received = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Within, both signals raise `KeyboardInterrupt`. Only the main thread gets signals."""
        is_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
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

    def _receive(self, *_: Any) -> None:
        is_first, self.received = not self.received, True
        if is_first:  # not `print`, which the signal may have interrupted
            os.write(2, b"\nStopping, after saving. Press Ctrl-C again to stop at once.\n")
        if not (is_first and self._deferring):
            raise KeyboardInterrupt
