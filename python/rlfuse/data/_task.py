"""The record that every source of tasks produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Task:
    """One prompt to answer, and what a reward function needs to judge an answer."""

    prompt: tuple[Mapping[str, Any], ...]
    """Chat messages, each with a `role` and a `content`."""
    answer: str = ""
    """The right answer, or "" where the data has none."""
    source: str = ""
    """The data set's name: a reward function's `data_source`."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns: a reward function's `extra_info`."""
    origin: str = "a task"
    """Where it came from, for messages: "train.jsonl, line 7"."""
