"""Lay an episode's rewards on its sampled tokens."""

import math
from collections.abc import Sequence


def place_rewards(
    rewards: Sequence[float], lengths: Sequence[int], placement: str, discount: float
) -> list[float]:
    """Return a reward per sampled token, given each turn's reward and number of tokens.

    All but `per_turn` are OpenManus-RL's, and place the episode's total. Under `discounted` each
    turn spreads the total times `discount` to the power of the tokens sampled after it.
    """
    total, count = math.fsum(rewards), sum(lengths)
    placed: list[float] = []
    if placement == "per_turn":
        for reward, length in zip(rewards, lengths, strict=True):
            placed += [0.0] * (length - 1) + [reward]
    elif placement == "discounted":
        for length in lengths:
            later = count - len(placed) - length
            placed += [total * discount**later / length] * length
    elif placement == "uniform_positive" and total > 0:
        placed = [total / count] * count
    else:
        placed = [0.0] * (count - 1) + [total]
    return placed
