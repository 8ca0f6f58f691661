"""The twin-critic TD loss: a program per run of transitions, and one more adds up their sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import Denominator, TdInputs

from ._launch import kernel, launch, strided
from ._math import at_least, at_most, nan_where
from ._sequences import SUMS, add_up, field, live_tokens, read, reciprocal, store_all, wide_sum

LOSS, COUNT, VALUE, TARGET, DISTANCE = map(tl.constexpr, range(5))
_RUN = 512


@kernel()
def _td_runs(
    values: tl.tensor, value_row: tl.tensor, value_step: tl.tensor,
    next_values: tl.tensor, next_row: tl.tensor, next_step: tl.tensor,
    next_logprobs: tl.tensor, logprob_row: tl.tensor, logprob_step: tl.tensor,
    rewards: tl.tensor, reward_row: tl.tensor, reward_step: tl.tensor,
    terminated: tl.tensor, terminated_row: tl.tensor, terminated_step: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_step: tl.tensor,
    alpha: tl.tensor, fixed_alpha: tl.tensor, gamma: tl.tensor, count: tl.tensor,
    slopes: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    run, zero = tl.program_id(0).to(tl.int64), tl.zeros((), tl.int64)
    columns = run * BLOCK + tl.arange(0, BLOCK)
    at = live_tokens(mask, mask_row, mask_step, zero, columns, columns < count)
    live = at[2]
    twin = (zero + 1, columns, live)
    temperature = tl.zeros((), tl.float32) + fixed_alpha
    if alpha is not None:
        temperature = tl.load(alpha).to(tl.float32)
    temperature = nan_where(temperature < 0, temperature)

    other = read(next_values, next_row, next_step, twin, 0.0)
    least = nan_where(
        other != other, at_most(read(next_values, next_row, next_step, at, 0.0), other)
    )
    future = gamma * (least - temperature * read(next_logprobs, logprob_row, logprob_step, at, 0.0))
    goes_on = live & (read(terminated, terminated_row, terminated_step, at, 0.0) == 0)
    target = read(rewards, reward_row, reward_step, at, 0.0) + tl.where(goes_on, future, 0.0)
    first = read(values, value_row, value_step, at, 0.0)
    second = read(values, value_row, value_step, twin, 0.0)
    value = 0.5 * (first + second)
    first, second = first - target, second - target
    if slopes is not None:
        tl.store(slopes + columns, first, mask=columns < count)
        tl.store(slopes + count + columns, second, mask=columns < count)
    loss, distance = 0.5 * (first * first + second * second), 0.5 * (tl.abs(first) + tl.abs(second))
    sums += run * SUMS
    store_all(sums, (wide_sum(loss), wide_sum(live), wide_sum(value), wide_sum(target)))
    store_all(sums + DISTANCE, (wide_sum(distance), zero, zero, zero))


@kernel()
def _finish_td(
    sums: tl.tensor,
    runs: tl.tensor,
    denominator: tl.tensor,
    fixed_denominator: tl.tensor,
    loss: tl.tensor,
    summary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    totals, _ = add_up(sums, runs, BLOCK)
    count = field(totals, COUNT)
    scale = reciprocal(denominator, fixed_denominator, count)
    tl.store(loss, field(totals, LOSS) * scale)
    means = totals / at_least(count, 1.0)
    value, target, distance = field(means, VALUE), field(means, TARGET), field(means, DISTANCE)
    store_all(summary, (scale, count, count, value, target, distance))


def twin_td_loss(
    inputs: TdInputs,
    gamma: float,
    fixed_alpha: float,
    denominator: Denominator,
    loss: Tensor,
    slopes: Tensor | None,
    summary: Tensor,
) -> None:
    count = inputs.values.shape[1]
    runs = triton.cdiv(count, _RUN)
    sums = inputs.values.new_empty((runs, SUMS.value), dtype=torch.float64)
    operands = *strided(*inputs[:-1]), inputs.alpha, fixed_alpha, gamma, count
    launch(_td_runs, (runs,), *operands, slopes, sums, BLOCK=_RUN, num_warps=8)
    launch(_finish_td, (1,), sums, runs, *denominator, loss, summary, BLOCK=64)
