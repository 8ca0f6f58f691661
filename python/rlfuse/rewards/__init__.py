"""Scores out: reward functions with verl's `compute_score` signature, built in or registered.

Every helper process imports this package, so it imports neither the config nor the tasks.
"""

from rlfuse.rewards._answers import ReplyParts, with_reply
from rlfuse.rewards._builtin import (
    DEFAULT_REWARDS,
    bleu,
    calc_x,
    equivalent,
    exact,
    format,
    good_accuracy,
    gsm8k,
    numeric,
    suited_to,
)
from rlfuse.rewards._cache import Cache, cache_key
from rlfuse.rewards._caller import Caller, PartScore
from rlfuse.rewards._custom import (
    Arguments,
    Part,
    RewardFunction,
    import_files,
    make_part,
    register,
)
from rlfuse.rewards._maths import as_a_reply
from rlfuse.rewards._numbers import parse_number

__all__ = [
    "bleu",
    "calc_x",
    "equivalent",
    "exact",
    "format",
    "good_accuracy",
    "gsm8k",
    "numeric",
    "register",
]
