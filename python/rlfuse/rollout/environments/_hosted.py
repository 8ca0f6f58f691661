"""A user's environment, with a process per episode.

A thread that hangs can't be stopped, and one that crashes takes the worker with it.
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout import _commands
from rlfuse.rollout._interaction import EpisodeError, overdue
from rlfuse.rollout.environments._interface import Outcome


class EnvironmentHost:
    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        self._config, self._limits = config, limits
        self._lock = threading.Lock()
        self._start()

    def environment(self) -> "_HostedEnvironment":
        return _HostedEnvironment(self, self._limits.timeout)

    def close(self) -> None:
        self._control.close()
        _commands.stop(self._process)

    def fork(self) -> Connection:
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._start()
            ours, theirs = socket.socketpair()
            with ours, theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
                return Connection(ours.detach())

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = _commands.start(
                [sys.executable, "-P", "-m", f"{__package__}._host"],
                stdin=theirs,
                env={"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        timeout = self._limits.start_timeout
        with Connection(os.dup(self._control.fileno())) as connection:
            problem = f"wasn't imported within episode.start_timeout={timeout:g} s"
            try:
                connection.send((self._config.name, self._config.kwargs))
                if connection.poll(timeout):
                    connection.recv()
                    return
            except (EOFError, OSError):
                problem = "failed to import in a process of its own"
        self.close()
        raise ValueError(f"env.name: {self._config.name} {problem}")


class _HostedEnvironment:
    def __init__(self, host: EnvironmentHost, timeout: float) -> None:
        self._host, self._timeout = host, timeout
        self._connection: Connection | None = None
        self._process: psutil.Process | None = None
        self._answers = False

    def reset(self, task: Task, seed: int) -> str:
        self._connection = self._host.fork()
        self._process = psutil.Process(self._exchange("start"))
        return str(self._exchange("reset", (task, seed)))

    def step(self, action: str) -> Outcome:
        return Outcome(*self._exchange("step", (action,)))

    def close(self) -> None:
        with suppress(EpisodeError):
            if self._answers:
                self._exchange("close", ())
        if self._process:
            _commands.kill_tree(self._process)
        if self._connection:
            self._connection.close()

    def _exchange(self, method: str, arguments: tuple[Any, ...] | None = None) -> Any:
        assert self._connection is not None
        self._answers = False
        try:
            if arguments is not None:
                self._connection.send((method, arguments))
            if not self._connection.poll(self._timeout):
                raise EpisodeError(overdue(f"the environment's {method}", self._timeout))
            result, problem = self._connection.recv()
        except (EOFError, OSError):
            raise EpisodeError(f"the environment's process died in {method}") from None
        self._answers = True
        if problem:
            raise EpisodeError(f"the environment's {method} failed: {problem}")
        return result
