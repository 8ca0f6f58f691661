"""How AgentGym's servers differ from one another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlfuse.data import Task


@dataclass(frozen=True, kw_only=True)
class Dialect:
    task_key: str  # in /reset
    id_key: str = "id"
    text_key: str = "observation"  # in /step's reply
    prefix: str = ""  # of every route
    creates_with_task: bool = False
    has_score: bool = False  # the episode's reward so far
    reset_options: Mapping[str, Any] = field(default_factory=dict)


DIALECTS = {
    "textcraft": Dialect(task_key="data_idx"),
    "babyai": Dialect(task_key="data_idx", has_score=True),
    "sciworld": Dialect(task_key="data_idx", has_score=True),
    "alfworld": Dialect(task_key="game", reset_options={"world_type": "Text"}),
    "wordle": Dialect(task_key="seed", prefix="/wordle"),
    "maze": Dialect(task_key="game", prefix="/maze"),
    "webshop": Dialect(task_key="session_id", id_key="env_idx", text_key="state"),
    "sqlgym": Dialect(task_key="item_id", id_key="env_idx", text_key="state"),
    "searchqa": Dialect(task_key="id", id_key="env_idx", creates_with_task=True),
}


def task_number(task: Task, name: str) -> int:
    """`textcraft_286` is the server's task 286, wherever its row lies in the file."""
    item = task.extra.get("item_id")
    match = re.fullmatch(r"(?:(.*)_)?([0-9]{1,18})", str(item))
    if match is None:
        raise ValueError(
            f"{task.origin}: env.name={name} needs an item_id such as {name}_7, got {item!r:.60}"
        )
    if match[1] in DIALECTS and match[1] != name:
        raise ValueError(f"{task.origin}: {item} isn't a task of env.name={name}")
    return int(match[2])
