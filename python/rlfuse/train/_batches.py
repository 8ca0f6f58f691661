"""A step's trajectories as flat tensors, and their parts as mini-batches and micro-batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlfuse.models import OutputHead, Result, computed_tokens, run_indexed, trie_order
from rlfuse.ops import IndexedHidden
from rlfuse.rollout import Group, Segment, Support, Trajectory

# A critic's head gets a hidden state for each position of the padded rows, shared or not. This many
# of them take less memory than one layer keeps for a token.
_MOST_PADDED = 16


@dataclass(frozen=True)
class SegmentRange:
    """A segment up to its last sampled token, as a range of the batch's tokens."""

    start: int
    length: int
    trajectory: int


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
                length = len(segment.tokens) - segment.sampled[::-1].index(True)
                rows.append(SegmentRange(start, length, index))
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
        self.places = (starts[:, None] + columns)[self._real]
        self._device, self._rows, self._support = device, rows, batch.support
        self._tokens, self._live = batch.tokens, batch.live
        self.input_ids, self.loss_mask = self.take(batch.tokens), self.take(batch.live)

    def take(self, flat: Tensor) -> Tensor:
        """`[N]` to `[rows, T]`."""
        return self._upload(self._padded(flat))

    def _padded(self, flat: Tensor) -> Tensor:
        padded = flat.new_zeros(self._real.shape)
        padded[self._real] = flat[self.places]
        return padded

    def take_live(self, flat: Tensor) -> Tensor:
        """`[N]` to the live tokens' values, row after row. A blank has a single 0."""
        values = flat[self.places[self._live[self.places]]]
        return self._upload(values if len(values) else flat.new_zeros(1))

    def support(self) -> tuple[Tensor, Tensor] | None:
        """Return the ids that the sampler kept, and offsets over the `rows * T` positions."""
        if self._support is None:
            return None
        ids, offsets = self._support
        own = [ids[offsets[row.start] : offsets[row.start + row.length]] for row in self._rows]
        sizes = self.take(offsets[1:]) - self.take(offsets[:-1])
        return self._upload(torch.cat([ids[:0], *own])), _offsets(sizes)

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)

    def through(
        self, model: nn.Module, op: Callable[[IndexedHidden, OutputHead, Tensor], Result]
    ) -> Result:
        """Return `op(hidden states, head, loss mask)` from inside the model's forward."""
        tokens, live = self._padded(self._tokens), self._padded(self._live)
        return run_indexed(model, tokens, None, live, "auto", op, self._device)

    def real(self, padded: Tensor) -> Tensor:
        """`[rows, T]` to the values of `places`, still on the device."""
        return padded.detach().flatten()[self._upload(self._real.flatten().nonzero()[:, 0])]


def micro_batch_rows(
    batch: Batch, ranks: int, max_tokens: int, max_rows: int | None, *, as_trees: bool
) -> list[list[list[SegmentRange]]]:
    """Return each rank's micro-batches. All get as many, as FSDP2 would hang otherwise.

    With `as_trees`, the model computes once what the rows of a micro-batch begin with.
    """
    tokens, rows = batch.tokens.numpy(), batch.rows
    inputs = [tokens[row.start : row.start + row.length - 1] for row in rows]
    order, shared = trie_order(inputs) if as_trees else (range(len(rows)), [0] * len(rows))
    packer = _Packer([len(inputs[index]) for index in order], shared)
    shares = [
        [[rows[index] for index in sorted(order[a:b])] for a, b in pairwise(cuts)]
        for cuts in (packer.cuts(*share, max_tokens, max_rows) for share in packer.shares(ranks))
    ]
    return [share + [[]] * (max(map(len, shares)) - len(share)) for share in shares]


class _Packer:
    """Cuts rows in their trie's order, where a cut before row `i` repeats `shared[i]` tokens."""

    def __init__(self, lengths: list[int], shared: list[int]) -> None:
        self._lengths, self._shared = lengths, np.array([*shared, 0])
        self._total_before = np.cumsum([0, *lengths])
        self._unique_before = self._total_before - np.cumsum([0, *shared])

    def _unique(self, start: int, stop: Any) -> Any:
        return self._unique_before[stop] - self._unique_before[start] + self._shared[start]

    def shares(self, ranks: int) -> Iterator[tuple[int, int]]:
        """Yield each rank's stretch. A tree is divided only where the busiest rank gains by it."""
        start, end = 0, len(self._lengths)
        for later in reversed(range(ranks)):
            stop = end
            if later and start < end:
                stops = np.arange(start + 1, end + 1)
                rest = (self._unique_before[end] - self._unique_before[stops]) / later
                busiest = np.maximum(self._unique(start, stops), rest + self._shared[stops])
                stop = int(stops[busiest.argmin()])
            yield start, stop
            start = stop

    def cuts(self, start: int, stop: int, max_tokens: int, max_rows: int | None) -> list[int]:
        """Join neighbours while they fit, first those that share most: a tree that fits is whole.

        Returns the bounds of the runs. A row that is too long goes alone.
        """
        before = {cut: cut - 1 for cut in range(start, stop + 1)}
        after = {cut: cut + 1 for cut in before}
        widths = dict(enumerate(self._lengths[start:stop], start))  # by a run's first row
        for cut in sorted(range(start + 1, stop), key=lambda cut: -self._shared[cut]):
            a, b = before[cut], after[cut]
            count, width = b - a, max(widths[a], widths[cut])
            total = self._total_before[b] - self._total_before[a]
            computed = computed_tokens(count, width, total, self._unique(a, b))
            fits = max(computed, count * width / _MOST_PADDED) <= max_tokens
            if fits and count <= (max_rows or count):
                after[a], before[b], widths[a] = b, a, width
                del before[cut]
        return list(before)
