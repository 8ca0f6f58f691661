"""Each reward against its group's: a program per group, in float64."""

import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import Groups

from ._codes import GRPO, RLOO
from ._launch import kernel, launch
from ._math import INFINITY, at_least
from ._sequences import SUMS, wide_sum
from ._token_loss import TOKENS


@triton.jit
def members(
    rewards: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """A block of a group: rows, which exist, which count, and rewards.

    A row counts if its reward is finite and, given sequences' `sums`, it has a live token.
    """
    index = start + tl.arange(0, BLOCK)
    exists = index < end
    rows = tl.load(order + index, mask=exists, other=0)
    reward = tl.load(rewards + rows, mask=exists, other=0.0)
    counts = exists & (tl.abs(reward) < INFINITY)
    if sums is not None:
        counts &= tl.load(sums + rows * SUMS + TOKENS, mask=exists, other=0.0) > 0
    return rows, exists, counts, reward.to(tl.float64)


@triton.jit
def moments(
    rewards: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Count, best, the mean less the best, and std.

    Measured from the best, so equal rewards give exact 0.
    """
    zero = tl.zeros((), tl.float64)
    n, best, excess, squares = zero, zero - INFINITY, zero, zero
    for start in range(begin, end, BLOCK):
        _rows, _exists, counts, reward = members(rewards, order, sums, start, end, BLOCK)
        n += wide_sum(counts)
        best = at_least(best, tl.max(tl.where(counts, reward, -INFINITY)))
    for start in range(begin, end, BLOCK):
        _rows, _exists, counts, reward = members(rewards, order, sums, start, end, BLOCK)
        excess += tl.sum(tl.where(counts, reward - best, 0.0))
    excess /= at_least(n, 1.0)
    for start in range(begin, end, BLOCK):
        _rows, _exists, counts, reward = members(rewards, order, sums, start, end, BLOCK)
        centred = reward - best - excess
        squares += tl.sum(tl.where(counts, centred * centred, 0.0))
    return n, best, excess, tl.sqrt(squares / at_least(n - 1, 1.0))


@kernel()
def _one_group(
    rewards: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    eps: tl.float64,
    out: tl.tensor,
    BASELINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    if begin < end:
        n, best, excess, std = moments(rewards, order, None, begin, end, BLOCK)
        for start in range(begin, end, BLOCK):
            rows, exists, counts, reward = members(rewards, order, None, start, end, BLOCK)
            advantage = reward - best - excess
            if BASELINE == GRPO:
                advantage /= std + eps
            elif BASELINE == RLOO:
                advantage *= n / (n - 1)
            tl.store(
                out + rows, tl.where(std > 0, tl.where(counts, advantage, 0.0), 0.0), mask=exists
            )


def group_advantages(
    rewards: Tensor, groups: Groups, baseline: int, eps: float, out: Tensor
) -> None:
    grid = (groups.offsets.shape[0] - 1,)
    launch(_one_group, grid, rewards, *groups, eps, out, baseline, BLOCK=64, num_warps=1)
