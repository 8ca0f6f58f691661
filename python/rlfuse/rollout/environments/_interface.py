"""A text environment."""

from typing import NamedTuple, Protocol

from rlfuse.data import Task


class Outcome(NamedTuple):
    """What an action led to. A plain tuple of the three will do."""

    observation: str
    reward: float = 0.0
    done: bool = False


class Environment(Protocol):
    """One episode's environment, made with the keywords in `env.kwargs`.

    Its methods may be `async`. If it has a `close()`, that is called when the episode is over.
    """

    def reset(self, task: Task, seed: int) -> str | None:
        """Return the first observation, or None where the task's prompt says it all."""

    def step(self, action: str) -> Outcome:
        """Take the action that was read from one turn of the model."""
