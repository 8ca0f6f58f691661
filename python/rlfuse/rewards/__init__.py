"""Scores out: reward functions with verl's `compute_score` signature, built in or registered."""

from rlfuse.rewards._builtin import calc_x, exact, format, gsm8k, numeric
from rlfuse.rewards._lookup import register
from rlfuse.rewards._maths import good_accuracy

__all__ = ["calc_x", "exact", "format", "good_accuracy", "gsm8k", "numeric", "register"]
