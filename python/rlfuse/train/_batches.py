"""A step's trajectories as flat tensors, and their parts as mini-batches and micro-batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from rlfuse.rollout import Group, Segment, Support, Trajectory


@dataclass(frozen=True)
class SegmentRange:
    """A segment, as a range of the batch's tokens."""

    start: int
    length: int
    trajectory: int
    group: int


@dataclass(frozen=True, kw_only=True)
class Batch:
    """N tokens of B trajectories, end to end, on the CPU and alike on every rank.

    A part of a batch has the same tensors, with fewer `rows` and narrower masks.
    """

    tokens: Tensor  # [N]
    sampled: Tensor  # [N], the tokens that count in denominators
    live: Tensor  # [N], those of them whose trajectory has a reward
    sampler_logprobs: Tensor  # [N]
    support: tuple[Tensor, Tensor] | None  # the ids that the sampler kept, and [N + 1] offsets
    token_rewards: Tensor  # [N]
    owner: Tensor  # [N], each token's trajectory
    cu_seqlens: Tensor  # [B + 1]
    rewards: Tensor  # [B], NaN for a trajectory that teaches nothing
    groups: Tensor  # [B]
    rows: tuple[SegmentRange, ...]  # the segments that have a live token

    def only(self, trajectories: Tensor) -> "Batch":
        """Return the part that `trajectories`, a `[B]` mask, picks."""
        kept, tokens = trajectories.tolist(), trajectories[self.owner]
        rows = tuple(row for row in self.rows if kept[row.trajectory])
        return replace(self, sampled=self.sampled & tokens, live=self.live & tokens, rows=rows)

    def having(self, tokens: Tensor) -> "Batch":
        """Return the trajectories with a live token in the `[N]` mask `tokens`."""
        return self.only(self.totals(tokens & self.live) > 0)

    def totals(self, values: Tensor) -> Tensor:
        """Sum `[N]` values by trajectory."""
        return torch.zeros_like(self.rewards).index_add_(0, self.owner, values.double())

    def mean(self, values: Tensor) -> float:
        """Over live tokens; 0 without any."""
        return float(values[self.live].double().sum() / self.live.sum().clamp(min=1))

    def means(self, values: Tensor) -> list[float]:
        """Over each trajectory's live tokens; NaN without any."""
        return (self.totals(values.where(self.live, 0)) / self.totals(self.live)).tolist()

    def has_split_trajectory(self) -> bool:
        return len({row.trajectory for row in self.rows}) < len(self.rows)


def make_batch(groups: Sequence[Group]) -> Batch:
    trajectories = [one for group in groups for one in group.trajectories]
    numbers = [number for number, group in enumerate(groups) for _ in group.trajectories]
    segments = [segment for one in trajectories for segment in one.segments]
    lengths = [sum(len(segment.tokens) for segment in one.segments) for one in trajectories]
    rewards = torch.tensor([_reward(one) for one in trajectories], dtype=torch.float64)
    owner = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64))
    sampled = _flat((segment.sampled for segment in segments), torch.bool)
    rows, start = [], 0
    for index, one in enumerate(trajectories):
        for segment in one.segments:
            if any(segment.sampled) and math.isfinite(one.reward):
                rows.append(SegmentRange(start, len(segment.tokens), index, numbers[index]))
            start += len(segment.tokens)
    return Batch(
        tokens=_flat((segment.tokens for segment in segments), torch.int64),
        sampled=sampled,
        live=sampled & rewards.isfinite()[owner],
        sampler_logprobs=_flat((segment.logprobs for segment in segments), torch.float32),
        support=_support(segments),
        token_rewards=_flat(map(_token_rewards, trajectories), torch.float32),
        owner=owner,
        cu_seqlens=torch.tensor(list(accumulate(lengths, initial=0))),
        rewards=rewards,
        groups=torch.tensor(numbers, dtype=torch.int64),
        rows=tuple(rows),
    )


def _flat(parts: Iterable[Sequence[float]], dtype: torch.dtype) -> Tensor:
    return torch.tensor(list(chain.from_iterable(parts)), dtype=dtype)


def _support(segments: Sequence[Segment]) -> tuple[Tensor, Tensor] | None:
    joined = Support.join((len(segment.tokens), segment.support) for segment in segments)
    if joined is None:
        return None
    return torch.from_numpy(joined.ids), _offsets(torch.from_numpy(joined.sizes))


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))


def _reward(one: Trajectory) -> float:
    for segment in one.segments:
        # One short tuple would shift every later token of the batch.
        sizes = len(segment.sampled), len(segment.logprobs), len(segment.rewards or segment.tokens)
        if set(sizes) != {len(segment.tokens)}:
            raise ValueError(
                f"a segment of {len(segment.tokens)} tokens needs as many flags, log-probs and "
                f"rewards, got {sizes}"
            )
        if segment.support and (sets := len(segment.support.sizes)) != len(segment.tokens):
            raise ValueError(
                f"a segment of {len(segment.tokens)} tokens needs as many kept sets, got {sets}"
            )
        if any(segment.sampled[:1]):
            raise ValueError("a segment's first token can't be sampled: no prompt comes before it")
    acted = any(any(segment.sampled) for segment in one.segments)
    return one.reward if acted and math.isfinite(one.reward) else math.nan


def _token_rewards(one: Trajectory) -> list[float]:
    rewards = [x for s in one.segments for x in s.rewards or [0.0] * len(s.tokens)]
    flags = [flag for segment in one.segments for flag in segment.sampled]
    if any(flags) and not any(segment.rewards for segment in one.segments):
        rewards[-1 - flags[::-1].index(True)] = one.reward
    return rewards


def mini_batches(batch: Batch, groups: int, size: int | None, epochs: int) -> list[Batch]:
    """Return a part for each optimizer step: `size` whole groups, in a new order each epoch."""
    if size is None or size >= groups:
        return [batch] * epochs
    orders = (torch.randperm(groups).split(size) for _ in range(epochs))
    return [batch.only(torch.isin(batch.groups, part)) for order in orders for part in order]


class MicroBatch:
    """Rows padded on the right. Without rows it is a blank that only keeps ranks in step."""

    def __init__(self, batch: Batch, rows: Sequence[SegmentRange], device: torch.device) -> None:
        starts, lengths = torch.tensor([(row.start, row.length) for row in rows] or [(0, 0)]).T
        columns = torch.arange(max(int(lengths.max()), 2))
        self._real = columns < lengths[:, None]
        self._places = (starts[:, None] + columns)[self._real]
        self._device, self._rows, self._support = device, rows, batch.support
        self.groups = [row.group for row in rows] or [0]
        self.input_ids = self.take(batch.tokens)
        self.loss_mask = self.take(batch.live)

    def take(self, flat: Tensor) -> Tensor:
        """`[N]` to `[rows, T]`."""
        padded = flat.new_zeros(self._real.shape)
        padded[self._real] = flat[self._places]
        return padded.to(self._device)

    def support(self) -> tuple[Tensor, Tensor] | None:
        """Return the ids that the sampler kept, and offsets over the `rows * T` positions."""
        if self._support is None:
            return None
        ids, offsets = self._support
        own = [ids[offsets[row.start] : offsets[row.start + row.length]] for row in self._rows]
        sizes = self.take(offsets[1:]) - self.take(offsets[:-1])
        return torch.cat([ids[:0], *own]).to(self._device), _offsets(sizes)

    def put(self, flat: Tensor, padded: Tensor) -> None:
        flat[self._places] = padded.detach().cpu()[self._real]


def micro_batch_rows(
    rows: Sequence[SegmentRange], rank: int, ranks: int, max_tokens: int, max_rows: int | None
) -> list[Sequence[SegmentRange]]:
    """Return this rank's runs of rows. Every rank gets as many, as FSDP2 would hang otherwise."""
    runs = [list(_runs(share, max_tokens, max_rows)) for share in _shares(rows, ranks)]
    return [*runs[rank], *[()] * (max(map(len, runs)) - len(runs[rank]))]


def _shares(rows: Sequence[SegmentRange], ranks: int) -> list[list[SegmentRange]]:
    """About as many tokens for each rank. Neighbours stay together, as they share a prompt."""
    shares: list[list[SegmentRange]] = [[] for _ in range(ranks)]
    total, before = sum(row.length for row in rows), 0
    for row in rows:
        shares[(before + row.length // 2) * ranks // total].append(row)
        before += row.length
    return shares


def _runs(
    rows: Sequence[SegmentRange], max_tokens: int, max_rows: int | None
) -> Iterator[Sequence[SegmentRange]]:
    """Yield runs that fit `max_tokens`, padding included. A longer row goes alone."""
    run: list[SegmentRange] = []
    width = 0
    for row in rows:
        if run and (len(run) == max_rows or (len(run) + 1) * max(width, row.length) > max_tokens):
            yield run
            run, width = [], 0
        run.append(row)
        width = max(width, row.length)
    if run:
        yield run
