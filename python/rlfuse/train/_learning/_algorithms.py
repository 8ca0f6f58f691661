"""Each algorithm, as the way from a step's rewards to the advantages that the learner follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor, nn

from rlfuse import ops
from rlfuse.models._anchor import Anchor
from rlfuse.train._learning._algorithm_config import AlgorithmConfig
from rlfuse.train._learning._batches import Row

# The model's log-probs of every row's tokens, end to end, without gradients.
Score = Callable[[Sequence[Row]], Tensor]

_ADPO_METRICS = ("loss", "mean_tau", "kl_penalty", "anchor_kl", "dropped_prompts")


@dataclass(frozen=True, kw_only=True)
class Credit:
    """The gradient is that of `-sum(advantage * log-prob) / denominator` over sampled tokens."""

    advantages: Sequence[Sequence[float]]  # for each row, one per token
    denominator: float
    loss: float | None = None  # to report in place of the policy loss, which has the same gradient
    metrics: Mapping[str, float] = field(default_factory=dict)


class Algorithm(Protocol):
    def credit(self, rows: Sequence[Row], score: Score) -> Credit:
        """Look at the whole batch, so that the learner may split it in any way."""

    def after_step(self, credit: Credit) -> Mapping[str, float]:
        """Follow the optimizer's step, and return more metrics."""


def make_algorithm(config: AlgorithmConfig, model: nn.Module) -> Algorithm:
    return ADPO(config, model) if config.name == "adpo" else GRPO()


class GRPO:
    def credit(self, rows: Sequence[Row], score: Score) -> Credit:
        advantages = ops.group_advantages(_rewards(rows), [row.group for row in rows]).tolist()
        return Credit(
            advantages=[
                [a] * len(row.segment.tokens) for row, a in zip(rows, advantages, strict=True)
            ],
            denominator=sum(sum(row.segment.sampled) for row in rows),
        )

    def after_step(self, credit: Credit) -> Mapping[str, float]:
        return {}


class ADPO:
    def __init__(self, config: AlgorithmConfig, model: nn.Module) -> None:
        self._objective = config.adpo()
        self._anchor = None
        if config.anchor_update_mode != "on_policy":
            mode = config.anchor_update_mode
            self._anchor = Anchor(model, mode, config.ema_alpha, config.kl_threshold)
        self._anchor_updates = 0

    def credit(self, rows: Sequence[Row], score: Score) -> Credit:
        lengths = [len(row.segment.tokens) for row in rows]
        mask = torch.tensor([flag for row in rows for flag in row.segment.sampled])
        # As its own anchor, the policy's log-probs cancel, so they need not be computed.
        logprobs, anchor = torch.zeros(len(mask)), None
        if self._anchor is not None:
            logprobs = score(rows)
            with self._anchor.in_place_of_policy():
                anchor = score(rows)
        advantages, result = ops.adpo_advantages(
            logprobs,
            anchor,
            _rewards(rows),
            [row.group for row in rows],
            mask,
            objective=self._objective,
            cu_seqlens=torch.tensor(list(accumulate(lengths, initial=0))),
        )
        return Credit(
            advantages=[part.tolist() for part in advantages.split(lengths)],
            denominator=1,
            loss=float(result.loss),
            metrics={f"adpo/{name}": float(result.metrics[name]) for name in _ADPO_METRICS},
        )

    def after_step(self, credit: Credit) -> Mapping[str, float]:
        anchor = self._anchor
        self._anchor_updates += anchor is None or anchor.after_step(
            credit.metrics["adpo/anchor_kl"]
        )
        return {"adpo/anchor_updates": self._anchor_updates}


def _rewards(rows: Sequence[Row]) -> Tensor:
    return torch.tensor([row.reward for row in rows], dtype=torch.float64)
