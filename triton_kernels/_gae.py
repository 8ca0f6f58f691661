"""Generalized advantage estimation: a program scans each sequence backwards, block by block.

A_t = delta_t + c_(t+1), where c is what a step hands to the live step before it: gamma lam A_t,
plus the bootstrap gamma v_t unless `next_values` supplies it. So c_t = bias + gain c_(t+1), and a
masked step hands c on as it is.
"""

import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import GaeInputs

from ._launch import INTERPRETED, kernel, launch, sequence_count, strided
from ._sequences import live_tokens, read, span


@triton.jit
def _compose(
    later_gain: tl.tensor, later_bias: tl.tensor, gain: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """A zero gain stops even a NaN."""
    return gain * later_gain, tl.where(gain == 0, bias, bias + gain * later_bias)


@kernel()
def _scan(
    rewards: tl.tensor, reward_row: tl.tensor, reward_step: tl.tensor,
    values: tl.tensor, value_row: tl.tensor, value_step: tl.tensor,
    next_values: tl.tensor, next_row: tl.tensor, next_step: tl.tensor,
    terminated: tl.tensor, terminated_row: tl.tensor, terminated_step: tl.tensor,
    truncated: tl.tensor, truncated_row: tl.tensor, truncated_step: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_step: tl.tensor,
    cu_seqlens: tl.tensor, width: tl.tensor, gamma: tl.tensor, lam: tl.tensor,
    advantages: tl.tensor, returns: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, end, output, _ = span(cu_seqlens, width)
    lane = tl.arange(0, BLOCK)
    carry = tl.zeros((), tl.float64)
    for done in range(0, end - begin, BLOCK):
        columns = end - 1 - done - lane
        at = live_tokens(mask, mask_row, mask_step, row, columns, columns >= begin)
        live = at[2]
        value = read(values, value_row, value_step, at, 0.0).to(tl.float64)
        delta = read(rewards, reward_row, reward_step, at, 0.0).to(tl.float64) - value
        ended = read(terminated, terminated_row, terminated_step, at, 0.0) != 0
        cut = ended | (read(truncated, truncated_row, truncated_step, at, 0.0) != 0)
        if next_values is None:
            bias = (value + delta * lam) * gamma
        else:
            next_value = read(next_values, next_row, next_step, at, 0.0).to(tl.float64)
            delta += tl.where(ended, 0.0, next_value * gamma)
            bias = delta * lam * gamma
        gain = tl.where(live, (~cut).to(tl.float64) * lam * gamma, 1.0)
        gain, bias = tl.associative_scan((gain, bias), 0, _compose)
        handed = _compose(gain, carry, gain, bias)[1]
        received = tl.where(lane == 0, carry, tl.gather(handed, tl.maximum(lane - 1, 0), 0))
        advantage = tl.where(live, tl.where(cut, delta, delta + received), 0.0)
        tl.store(advantages + output + columns, advantage, mask=columns >= begin)
        tl.store(returns + output + columns, advantage + value, mask=columns >= begin)
        carry = tl.sum(tl.where(lane == BLOCK - 1, handed, 0.0))


def gae(inputs: GaeInputs, gamma: float, lam: float, advantages: Tensor, returns: Tensor) -> None:
    grid = (sequence_count(inputs.rewards, inputs.cu_seqlens),)
    operands = *strided(*inputs[:-1]), inputs.cu_seqlens, inputs.rewards.shape[1]
    # The interpreter scans one element at a time, whether or not it is in the sequence.
    block = 16 if INTERPRETED else 512
    launch(_scan, grid, *operands, gamma, lam, advantages, returns, BLOCK=block, num_warps=8)
