"""A process that calls reward functions, and can be stopped in the middle of one."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rlfuse.rewards._calls import Outcome

_PROGRAM = Path(__file__).with_name("_helper_main.py")
_LOAD_SECONDS = 900.0  # a reward's file may load a model
_FOREVER = 1e8  # a socket takes no infinite time limit
_EXIT_SECONDS = 2.0


class Helper:
    """Not `multiprocessing`: a fork of a Ray worker is unsafe, and a spawn would import torch."""

    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        self._replies = self._channel.makefile("rb")
        watched, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        with theirs, os.fdopen(watched, "rb"):
            passed = (theirs.fileno(), watched)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", _PROGRAM, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,  # a group, so that what a function starts ends with it
            )
        self._stopped = False

    @property
    def alive(self) -> bool:
        return not self._stopped and self._process.poll() is None

    def load(self, parts: bytes) -> Outcome:
        outcome = self._ask([list(sys.path), parts], _LOAD_SECONDS)
        late = Outcome(error=f"failed to load within {_LOAD_SECONDS:g} s")
        return late if outcome.timed_out else outcome

    def call(self, request: bytes, seconds: float) -> Outcome:
        return self._ask([request], seconds)

    def hang_up(self) -> None:
        """End the wait for a reply. Any thread may call this."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def stop(self, patience: float = _EXIT_SECONDS) -> None:
        """Give the process `patience` seconds to close its files and exit, then kill its group."""
        if self._stopped:
            return
        self._stopped = True
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        for end in (self._replies, self._channel, self._lifeline):
            end.close()

    def _ask(self, messages: list[object], seconds: float) -> Outcome:
        try:
            self._channel.settimeout(min(seconds, _FOREVER))
            self._channel.sendall(b"".join(map(pickle.dumps, messages)))
            outcome: Outcome = pickle.load(self._replies)
        except TimeoutError:
            self.stop(patience=0)
            return Outcome(error=f"timed out after {seconds:g} s (reward.timeout)", timed_out=True)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()
            code = self._process.returncode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Outcome(error=f"ended its process ({how})")
        return outcome
