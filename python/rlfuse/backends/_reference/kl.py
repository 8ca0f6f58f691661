"""Estimators of KL(policy || reference) from one token's log-probs."""

import math

import torch
from torch import Tensor

from rlfuse.backends._interface import Constants, Estimator, Formula
from rlfuse.backends._reference.objectives import LOG_RATIO_LIMIT


def k3(x: Tensor) -> tuple[Tensor, Tensor]:
    """exp(x) - x - 1 and its derivative in the log-prob, for x = l_ref - l."""
    held = x.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    # Near 0 the subtraction cancels. The series is carried to the dtype's precision.
    series = torch.zeros_like(held)
    for n in range(15 if x.dtype == torch.float64 else 9, 1, -1):
        series = series * held + 1 / math.factorial(n)
    value = torch.where(held.abs() < 0.5, series * held * held, held.expm1() - held)
    return value, torch.where(x.abs() > LOG_RATIO_LIMIT, 0, -held.expm1())


def penalty(formula: Formula, c: Constants, x: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
    """The KL term and its derivative, for x = l_ref - l and d = l - l_old."""
    if formula.estimator == Estimator.K1:
        value, slope = -x, torch.ones_like(x)
    elif formula.estimator == Estimator.K2:
        value, slope = 0.5 * x * x, -x
    elif formula.estimator == Estimator.ABS:
        value, slope = x.abs(), -x.sign()
    else:
        value, slope = k3(x)
    slope = -x if formula.straight_through else torch.where(value > c.kl_max, 0, slope)
    value = value.clamp(max=c.kl_max)
    if formula.ratio_weighted:
        ratio = d.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
        slope = ratio * (slope + torch.where(d.abs() > LOG_RATIO_LIMIT, 0, value))
        value = ratio * value
    return value, torch.where(x.isnan(), x, slope)
