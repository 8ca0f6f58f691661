"""Scores out: the built-in reward functions, which have verl's `compute_score` signature."""

from rlfuse.rewards._builtin import exact, gsm8k, numeric

__all__ = ["exact", "gsm8k", "numeric"]
