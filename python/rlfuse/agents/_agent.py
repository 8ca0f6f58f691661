"""Call a user's agent, whatever its shape."""

import asyncio
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from rlfuse._user_code import describe_error
from rlfuse.agents._checks import as_reward
from rlfuse.agents._command import CommandFailed
from rlfuse.agents._emit import KEY_VARIABLE, URL_VARIABLE
from rlfuse.agents._records import Rollout
from rlfuse.agents._resources import Resources

_ERROR_CHARS = 4000


@dataclass(frozen=True, kw_only=True)
class Assignment:
    attempt_id: str
    rollout: Rollout
    resources: Resources  # their models point at the proxy
    base_url: str
    api_key: str


@dataclass(frozen=True, kw_only=True)
class Outcome:
    reward: float | None = None  # what the agent returned
    error: str | None = None


def check_agent(agent: Any) -> None:
    """Raise unless it can be called with a task and resources."""
    if inspect.isclass(agent):
        _check_call(agent, 0, "an agent class must take no arguments; pass an instance of it")
        if not any({"rollout", "__call__"} & vars(base).keys() for base in agent.__mro__):
            raise TypeError(f"{agent.__name__} needs a method rollout(task, resources)")
    elif callable(entry := _entry(agent)):
        _check_call(entry, 2, "an agent takes (task, resources) and, if it likes, rollout")
    else:
        raise TypeError(f"agent must be a function, a class or a Command, got {agent!r:.80}")


class AgentRunner:
    """Runs attempts one after another, in a process of its own."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        # One loop for all attempts, as clients that an agent keeps are bound to it.
        self._loop = asyncio.new_event_loop()

    def run(self, assignment: Assignment) -> Outcome:
        _announce(assignment)
        try:
            value = self._call(assignment)
        except CommandFailed as error:
            return Outcome(error=str(error))
        except BaseException as error:  # `sys.exit` and a cancelled task among them
            return Outcome(error=describe_error(error)[:_ERROR_CHARS])
        try:
            return Outcome(reward=None if value is None else as_reward(value))
        except Exception as error:  # from any object's `__float__`
            return Outcome(error=f"the agent must return its reward or None: {error}")

    def _call(self, assignment: Assignment) -> Any:
        if inspect.isclass(self._agent):
            self._agent = self._agent()
        entry = _entry(self._agent)
        more = _extras(entry, assignment.rollout)
        value = entry(assignment.rollout.input, assignment.resources, **more)
        return self._settle(value) if inspect.isawaitable(value) else value

    def _settle(self, awaitable: Any) -> Any:
        try:
            return self._loop.run_until_complete(awaitable)
        finally:  # a task left behind would emit its reward into the next attempt
            for task in (left := asyncio.all_tasks(self._loop)):
                task.cancel()
            if left:
                self._loop.run_until_complete(asyncio.wait(left, timeout=5))


def _entry(agent: Any) -> Any:
    return getattr(agent, "rollout", agent)


def _extras(entry: Callable[..., Any], rollout: Rollout | None) -> dict[str, Any]:
    return {"rollout": rollout} if "rollout" in inspect.signature(entry).parameters else {}


def _check_call(entry: Callable[..., Any], count: int, rule: str) -> None:
    signature = inspect.signature(entry)
    try:
        signature.bind(*[None] * count, **_extras(entry, None))
    except TypeError:
        raise TypeError(f"{rule}, but this one takes {signature}") from None


def _announce(assignment: Assignment) -> None:
    os.environ[URL_VARIABLE] = assignment.base_url
    os.environ[KEY_VARIABLE] = assignment.api_key
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{assignment.base_url}/traces"
    os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
    os.environ["OTEL_EXPORTER_OTLP_TRACES_HEADERS"] = f"authorization=Bearer%20{assignment.api_key}"
    # Clients send even loopback requests to an HTTP_PROXY.
    host = urlsplit(assignment.base_url).hostname or ""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if direct != "*" and host not in direct.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{host}".lstrip(",")
