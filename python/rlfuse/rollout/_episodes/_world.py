"""What answers the model in an episode: an environment, or tools."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlfuse.data import Task
from rlfuse.rollout._chat import Message


class EpisodeError(Exception):
    """Ends one episode. Its text is all that the user needs."""


@dataclass(frozen=True, kw_only=True)
class Response:
    messages: Sequence[Message] = ()
    reward: float = 0.0
    done: bool = False
    action: str | None = None  # what the environment was sent
    answer: str | None = None  # the final answer, where it is only part of the turn
    counts: Mapping[str, float] = field(default_factory=dict)  # summed into the episode's metrics


class Session(Protocol):
    """One episode's side of a world. Its calls come from any thread, and limit their own time."""

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        """Return the first messages, given the task's own."""

    def respond(self, text: str) -> Response:
        """Answer one turn of the model."""

    def close(self) -> None:
        """Called once, whatever came before."""


class World(Protocol):
    @property
    def chat_options(self) -> Mapping[str, Any]:
        """Keywords for `Chat`."""

    def session(self) -> Session:
        """Return at once: the work belongs in `begin`."""

    def close(self) -> None:
        """End what the world started."""


def as_reward(value: Any, giver: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise EpisodeError(f"{giver} must give a finite number as the reward, got {value!r:.60}")
    return float(value)


def shortened(text: str, limit: int) -> str:
    """Also replaces half surrogate pairs, which JSON can carry and tokenizers refuse."""
    kept = text[:limit].encode(errors="replace").decode()
    return kept if len(text) <= limit else f"{kept}\n[{len(text) - limit:,} more characters]"
