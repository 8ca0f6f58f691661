"""Trajectories as padded micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlfuse.rollout._records import Segment


@dataclass(frozen=True)
class Row:
    segment: Segment
    reward: float
    group: int
    advantages: Sequence[float] = ()  # one per token, once they are known


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    input_ids: Tensor  # [B, T], padded on the right
    loss_mask: Tensor  # [B, T]
    sampler_logprobs: Tensor  # [B, T]
    advantages: Tensor  # [B, T]
    lengths: list[int]
    groups: list[int]


def micro_batches(rows: Sequence[Row], max_tokens: int, device: str) -> Iterator[MicroBatch]:
    """Yield runs of rows that fit `max_tokens`, padding included. A longer row goes alone."""
    batch: list[Row] = []
    width = 0
    for row in rows:
        length = len(row.segment.tokens)
        if batch and (len(batch) + 1) * max(width, length) > max_tokens:
            yield _collate(batch, device)
            batch, width = [], 0
        batch.append(row)
        width = max(width, length)
    if batch:
        yield _collate(batch, device)


def _collate(rows: Sequence[Row], device: str) -> MicroBatch:
    def padded(values: Sequence[Sequence[float]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True).to(device)

    return MicroBatch(
        input_ids=padded([row.segment.tokens for row in rows]),
        loss_mask=padded([row.segment.sampled for row in rows]),
        sampler_logprobs=padded([row.segment.logprobs for row in rows]),
        advantages=padded([row.advantages for row in rows]),
        lengths=[len(row.segment.tokens) for row in rows],
        groups=[row.group for row in rows],
    )
