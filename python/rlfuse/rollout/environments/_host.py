"""The process that imports a user's environment once, and forks for each episode.

Its standard input is a socket, which brings the class's name and keywords, then a socket for each
episode.
"""

import asyncio
import faulthandler
import inspect
import os
import random
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from rlfuse import _user_code
from rlfuse.data import Task
from rlfuse.rollout._interaction import EpisodeError, as_reward
from rlfuse.rollout.environments._interface import Outcome


class _Checked:
    """The user's environment, with results that the worker can unpickle and rely on."""

    def __init__(self, make: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        self._make, self._kwargs = make, kwargs
        self._environment: Any = None
        self._runner = asyncio.Runner()

    def reset(self, task: Task, seed: int) -> str:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        self._environment = self._make(**self._kwargs)
        observation = self._call("reset", task, seed)
        if not isinstance(observation, str | None):
            raise EpisodeError(f"it must return text or None, got {observation!r:.60}")
        return str(observation or "")

    def step(self, action: str) -> Outcome:
        result = self._call("step", action)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[0], str)):
            raise EpisodeError(f"it must return (text, reward, done), got {result!r:.60}")
        return Outcome(str(result[0]), as_reward(result[1], "it"), bool(result[2]))

    def close(self) -> None:
        if hasattr(self._environment, "close"):
            self._call("close")

    def _call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._environment, method)(*arguments)
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _serve_episode(connection: Connection, environment: _Checked) -> None:
    connection.send((os.getpid(), None))
    while True:
        method, arguments = connection.recv()
        result = problem = None
        try:
            result = getattr(environment, method)(*arguments)
        except EpisodeError as error:
            problem = str(error)
        except BaseException as error:
            problem = _user_code.describe_error(error)
        sys.stdout.flush()
        connection.send((result, problem))


def _main() -> None:
    faulthandler.enable()
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with Connection(os.dup(control.fileno())) as connection:
        spec, kwargs = connection.recv()
        make = _user_code.load(spec, "environment")
        connection.send((None, None))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended episodes leave no zombies
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        sys.stdout.flush()
        if os.fork() == 0:
            with suppress(BaseException):
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.set_inheritable(descriptors[0], False)
                _serve_episode(Connection(descriptors[0]), _Checked(make, kwargs))
            os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    _main()
