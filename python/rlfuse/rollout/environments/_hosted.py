"""A user's environment: one process imports it, and forks for each episode."""

import asyncio
import inspect
import random
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rlfuse import _user_code
from rlfuse._subprocess import Child, ChildEnded, ChildRaised
from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._interaction import EpisodeError, as_reward, overdue
from rlfuse.rollout._records import Instance
from rlfuse.rollout.environments._interface import Outcome


class EnvironmentHost:
    tools, action_pattern = (), None

    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        self._config, self._limits = config, limits
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def environment(self, instance: Instance | None) -> "_HostedEnvironment":
        return _HostedEnvironment(self, self._limits.timeout)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._process.stop()

    def fork(self) -> Child:
        timeout = self._limits.start_timeout
        with self._lock:
            with suppress(ChildEnded, TimeoutError):  # it died or froze, and has been stopped
                return self._process.clone(timeout=timeout)
            if self._closed:
                raise EpisodeError("the environment has been closed")
            self._start()
            return self._process.clone(timeout=timeout)

    def _start(self) -> None:
        name, timeout = self._config.name, self._limits.start_timeout
        self._process = Child.spawn()
        try:
            self._process.load(_CheckedEnvironment, name, self._config.kwargs, timeout=timeout)
            return
        except TimeoutError:
            problem = f"wasn't imported within episode.start_timeout={timeout:g} s"
        except (ChildEnded, ChildRaised) as error:
            problem = f"failed to import in a process of its own: {error}"
        self._process.stop()
        raise ValueError(f"env.name: {name} {problem}")


class _HostedEnvironment:
    """The worker's end of one episode's process."""

    def __init__(self, host: EnvironmentHost, timeout: float) -> None:
        self._host, self._timeout = host, timeout
        self._process: Child | None = None

    def reset(self, task: Task, seed: int) -> str:
        self._process = self._host.fork()
        return str(self._call("reset", task, seed))

    def step(self, action: str) -> Outcome:
        return Outcome(*self._call("step", action))

    def close(self) -> None:
        if self._process:
            with suppress(EpisodeError):
                if self._process.alive:
                    self._call("close")
            self._process.stop(patience=0)

    def _call(self, method: str, *arguments: Any) -> Any:
        assert self._process is not None
        try:
            result, problem = self._process.call("run", method, *arguments, timeout=self._timeout)
        except TimeoutError:
            raise EpisodeError(overdue(f"the environment's {method}", self._timeout)) from None
        except ChildEnded:
            raise EpisodeError(f"the environment's process died in {method}") from None
        if problem:
            raise EpisodeError(f"the environment's {method} failed: {problem}")
        return result


class _CheckedEnvironment:
    """The user's environment in its own process, with results that the worker can rely on."""

    def __init__(self, spec: str, kwargs: Mapping[str, Any]) -> None:
        self._make, self._kwargs = _user_code.load(spec, "environment"), kwargs
        self._environment: Any = None
        self._runner = asyncio.Runner()  # its loop is made at the first use, after the fork

    def run(self, method: str, *arguments: Any) -> tuple[Any, str | None]:
        """Return the result, or what went wrong."""
        try:
            return getattr(self, method)(*arguments), None
        except EpisodeError as error:
            return None, str(error)
        except BaseException as error:  # such as sys.exit(), after which `close` is still due
            return None, _user_code.describe_error(error)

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
