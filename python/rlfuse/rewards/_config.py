"""The `reward` keys."""

from dataclasses import dataclass
from typing import Any

from rlfuse._keys import key


@dataclass
class RewardConfig:
    name: str | None = key(None, "a built-in, or `file.py:function`", shown="suits the data")
    kwargs: dict[str, Any] = key({}, "more keywords for it: `reward.kwargs.tolerance=0.01`")
