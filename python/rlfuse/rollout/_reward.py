"""Call a reward function on a task's answers."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlfuse._user_code import describe_error
from rlfuse.data import Task
from rlfuse.data._columns import GSM8K
from rlfuse.rewards._config import RewardConfig
from rlfuse.rewards._lookup import (
    BUILT_IN,
    RewardFunction,
    absolute_name,
    find_function,
)
from rlfuse.rewards._numbers import parse_number

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True, kw_only=True)
class Score:
    value: float  # NaN when missing
    error: str | None = None  # why it is missing, without the task's origin
    metrics: Mapping[str, float] = field(default_factory=dict)


def make_reward(
    config: RewardConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None = None,
) -> "Reward":
    """Return the run's reward, checked against its tasks. `function` replaces `config.name`."""
    tasks = [*train, *val]
    if function is None:
        config.name = config.name or default_reward(tasks)
    reward = Reward(function or config.name or "", config.kwargs)
    reward.check(tasks)
    return reward


def default_reward(tasks: Sequence[Task]) -> str:
    """Name the built-in reward that suits most of `tasks`."""
    if all(task.source == GSM8K for task in tasks):
        return "gsm8k"
    numbers = sum(parse_number(task.answer) is not None for task in tasks)
    return "numeric" if 2 * numbers >= len(tasks) else "exact"


class Reward:
    """A built-in's name, `file.py:function` or a function, with its keyword arguments.

    A file is pickled as its path, so that each worker imports it for itself.
    """

    def __init__(self, spec: str | RewardFunction, kwargs: Mapping[str, Any] | None = None) -> None:
        self.name = spec if isinstance(spec, str) else getattr(spec, "__name__", repr(spec))
        self._spec = absolute_name(spec) if isinstance(spec, str) else spec
        self._kwargs = dict(kwargs or {})
        try:
            inspect.signature(self._function).bind(**dict.fromkeys(_ARGUMENTS), **self._kwargs)
        except TypeError as error:
            raise ValueError(
                f"reward {self.name} must take the keywords "
                f"{', '.join([*_ARGUMENTS, *self._kwargs])}: {error}"
            ) from None

    @property
    def _function(self) -> RewardFunction:
        return find_function(self._spec) if isinstance(self._spec, str) else self._spec

    def check(self, tasks: Sequence[Task]) -> None:
        """Raise now if a built-in could never reward an answer to one of `tasks`."""
        if self._function not in BUILT_IN.values():
            return
        for task in tasks:
            if not task.answer:
                raise ValueError(
                    f"{task.origin}: no answer for reward {self.name} to compare with. Name the "
                    f"column with data.answer_key (the row has {list(task.extra)}), or set "
                    "reward.name=file.py:function"
                )
            self(task, "")

    def score(self, answers: Sequence[tuple[Task, str]]) -> list[Score]:
        return [Score(value=self(task, answer)) for task, answer in answers]

    def close(self) -> None:
        pass

    def __call__(self, task: Task, answer: str) -> float:
        """Return the answer's reward, or NaN (missing) where the function gives None."""
        function = self._function
        try:
            result = function(
                data_source=task.source,
                solution_str=answer,
                ground_truth=task.answer,
                extra_info=dict(task.extra),
                **self._kwargs,
            )
        except Exception as error:
            cause = str(error) if function in BUILT_IN.values() else describe_error(error)
            raise ValueError(f"{task.origin}: reward {self.name} failed: {cause}") from error
        value = result.get("score", result) if isinstance(result, Mapping) else result
        if value is None:
            return math.nan
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise ValueError(
                f"{task.origin}: reward {self.name} must return a number, None or a dict with "
                f"'score', got {result!r:.60}"
            )
        return float(value)
