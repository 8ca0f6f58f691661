"""What answers the model in an episode, be it an environment or tools, and their time limit."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from rlfuse._user_code import describe_error
from rlfuse.config import ToolsSection
from rlfuse.data import Task
from rlfuse.rollout._chat import Message
from rlfuse.rollout._records import Instance
from rlfuse.rollout._replies import Reply

_Result = TypeVar("_Result")


class EpisodeError(Exception):
    """Ends one episode. Its text is all that the user needs."""


@dataclass(frozen=True, kw_only=True)
class Feedback:
    messages: Sequence[Message] = ()
    reward: float = 0.0
    done: bool = False
    action: str | None = None  # what the environment was sent
    answer: str | None = None  # the final answer, where it is only part of the turn
    counts: Mapping[str, float] = field(default_factory=dict)  # summed into the episode's metrics


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False  # the tool said so, which the model gets to read


def tool_feedback(results: Sequence[tuple[str, ToolResult]], limit: int) -> Feedback:
    """Each result comes with its tool's name. A turn without a call ends the episode."""
    messages = [
        {"role": "tool", "name": name, "content": shortened(result.text, limit)}
        for name, result in results
    ]
    counts = {"tools/calls": len(results), "tools/errors": sum(x.failed for _, x in results)}
    return Feedback(messages=messages, done=not results, counts=counts)


def tool_options(tools: Sequence[Mapping[str, Any]], config: ToolsSection) -> Mapping[str, Any]:
    """Keywords for `Chat`."""
    return {"tools": tools, "tool_format": config.format, "tool_prompt": config.prompt}


def refusals(reply: Reply) -> list[tuple[str, ToolResult]]:
    """The results of calls that name a tool, but can't be sent."""
    result = ToolResult("The arguments must be an object of names and values.", failed=True)
    return [(name, result) for name in reply.miscalled]


class Session(Protocol):
    """One episode's side of an interaction. Its calls limit their own time."""

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        """Return the first messages, given the task's own."""

    def respond(self, reply: Reply) -> Feedback:
        """Answer one turn of the model."""

    def close(self) -> None:
        """Called once, whatever came before."""


class Interaction(Protocol):
    @property
    def chat_options(self) -> Mapping[str, Any]:
        """Keywords for `Chat`."""

    def session(self, instance: Instance | None) -> Session:
        """Return at once: the work belongs in `begin`."""

    def close(self) -> None:
        """End what it started."""


def as_reward(value: Any, giver: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise EpisodeError(f"{giver} must give a finite number as the reward, got {value!r:.60}")
    return float(value)


def shortened(text: str, limit: int) -> str:
    """Also replaces half surrogate pairs, which JSON can carry and tokenizers refuse."""
    kept = text[:limit].encode(errors="replace").decode()
    return kept if len(text) <= limit else f"{kept}\n[{len(text) - limit:,} more characters]"


def within(seconds: float, what: str, call: Callable[[], _Result]) -> _Result:
    """Call a user's function on a daemon thread, so that one that hangs can't hold up the exit."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # such as sys.exit()
            future.set_exception(EpisodeError(describe_error(error)))

    threading.Thread(target=run, daemon=True).start()
    if not wait([future], seconds).done:
        raise EpisodeError(overdue(what, seconds))
    return future.result()


def overdue(what: str, seconds: float) -> str:
    return f"{what} didn't answer within episode.timeout={seconds:g} s"
