"""The `log` keys."""

from dataclasses import dataclass


@dataclass
class LogConfig:
    pass
