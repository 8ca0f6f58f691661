"""An objective and a KL penalty, reduced over a batch."""

import torch
from torch import Tensor

from rlfuse.backends._interface import (
    Constants,
    Denominator,
    Formula,
    Reduction,
    TokenInputs,
)
from rlfuse.backends._reference import kl, objectives
from rlfuse.backends._reference.objectives import LOG_RATIO_LIMIT, SEQUENCE_LOG_RATIO_LIMIT
from rlfuse.backends._segments import Sequences, grand_total


def reciprocal(denominator: Denominator, default: Tensor) -> Tensor:
    """1 / denominator: 0 for 0, and NaN for a negative one."""
    if denominator.tensor is not None:
        default = denominator.tensor.to(default.dtype)
    elif denominator.value >= 0:
        default = torch.full_like(default, denominator.value)
    return torch.where(default > 0, 1 / default, torch.where(default == 0, 0, torch.nan))


def token_shares(
    sequences: Sequences, reduction: int, denominator: Denominator
) -> tuple[Tensor, Tensor]:
    """A reduced loss is `scale * sum(shares * token losses)`. Returns shares and scale."""
    shares = sequences.read(sequences.live)
    lengths = sequences.sum(shares)
    count = lengths.sum() if reduction == Reduction.TOKEN_MEAN else lengths.sign().sum()
    if reduction == Reduction.SEQ_MEAN_TOKEN_MEAN:
        shares = sequences.read(1 / lengths)
    scale = (
        torch.ones_like(count) if reduction == Reduction.NONE else reciprocal(denominator, count)
    )
    return shares, sequences.checked(scale)


def _objective(
    sequences: Sequences,
    formula: Formula,
    constants: Constants,
    current: Tensor,
    old: Tensor,
    advantage: Tensor,
) -> objectives.Term:
    d = current - old
    total = mean = torch.zeros_like(d)
    if formula.summed:
        summand = getattr(objectives, f"{formula.kind}_summand", None)
        total = sequences.total(d if summand is None else summand(d, advantage, constants))
        mean = total / sequences.total(sequences.live).clamp(min=1)
    if formula.sequence_level:
        log_ratio, free = mean.clamp(max=SEQUENCE_LOG_RATIO_LIMIT), mean <= SEQUENCE_LOG_RATIO_LIMIT
    else:
        log_ratio, free = d.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT), d.abs() <= LOG_RATIO_LIMIT
    token = objectives.Token(current, old, advantage, log_ratio, free, total, mean)
    term: objectives.Term = getattr(objectives, formula.kind)(token, constants)
    if formula.kind == "kl_only":
        return term
    # Comparisons swallow NaN, so it is put back here, once for all objectives.
    broken = d.isnan() | advantage.isnan() | total.isnan()
    return term._replace(
        value=term.value.masked_fill(broken, torch.nan),
        slope=term.slope.masked_fill(broken, torch.nan),
    )


def token_loss(
    inputs: TokenInputs,
    formula: Formula,
    constants: Constants,
    denominator: Denominator,
    loss: Tensor,
    slopes: Tensor | None,
    summary: Tensor,
) -> None:
    sequences = Sequences(inputs.current, inputs.mask, inputs.cu_seqlens)
    current = sequences.read(inputs.current)
    zeros = torch.zeros_like(current)
    old = current if inputs.old is None else sequences.read(inputs.old)
    advantage = zeros if inputs.advantages is None else sequences.read(inputs.advantages)

    term = _objective(sequences, formula, constants, current, old, advantage)
    value, slope, penalty = term.value, term.slope, zeros
    if inputs.weights is not None:
        weights = sequences.read(inputs.weights)
        value, slope = weights * value, weights * slope
    if formula.estimator:
        reference = current if inputs.reference is None else sequences.read(inputs.reference)
        penalty, penalty_slope = kl.penalty(formula, constants, reference - current, current - old)
        value = value + constants.kl_coef * penalty
        slope = slope + constants.kl_coef * penalty_slope

    shares, scale = token_shares(sequences, formula.reduction, denominator)
    value = sequences.read(value * shares)
    loss.copy_(scale * (value if formula.reduction == Reduction.NONE else grand_total(value)))
    if slopes is not None:
        slopes.copy_(sequences.read(slope * shares))

    lengths = sequences.sum(sequences.live)
    low, high, dual, approx_kl, mean_kl = (
        grand_total(sequences.read(zeros if x is None else x)) / lengths.sum().clamp(min=1)
        for x in (term.low, term.high, term.dual, old - current, penalty)
    )
    counts = (lengths.sum(), lengths.sign().sum())
    summary.copy_(torch.stack([scale, *counts, low + high, low, high, dual, approx_kl, mean_kl]))
