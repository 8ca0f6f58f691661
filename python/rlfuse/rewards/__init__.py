"""Scores out: reward functions with verl's `compute_score` signature, built in or registered."""

from rlfuse.rewards._builtin import calc_x, exact, format, gsm8k, numeric
from rlfuse.rewards._cache import Cache, cache_key
from rlfuse.rewards._caller import Caller
from rlfuse.rewards._calls import Arguments, Outcome
from rlfuse.rewards._lookup import RewardFunction, import_files, register
from rlfuse.rewards._maths import good_accuracy
from rlfuse.rewards._numbers import parse_number
from rlfuse.rewards._parts import Part, make_part

__all__ = ["calc_x", "exact", "format", "good_accuracy", "gsm8k", "numeric", "register"]
