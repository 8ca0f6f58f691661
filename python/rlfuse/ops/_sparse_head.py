"""The head's gradient from a few tokens of each row: choosing them, and the two sparse products.

Each term of a row's gradient is a token's probability p times something. Keeping a token with the
chance min(p / θ, 1), and using max(p, θ) in place of its p, leaves every term's mean unchanged.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlfuse.backends import SparseRows, squashed
from rlfuse.ops import _chosen, _inputs
from rlfuse.ops._chosen import Upstream
from rlfuse.ops._head import Head

# Sparse products pay while a row keeps on average at most this share of the vocabulary. A GPU's is
# computed from an H100's bandwidth and matmul rate. The count bounds what is saved.
_CPU_SHARE, _GPU_SHARE, _MOST_KEPT = 1 / 16, 1 / 128, 1024
# Slots beyond a row's expected count: for the target, the draw, and the count's own rounding.
_SPARE = 3
_PROBED_ROWS = 32
_ROOM_OVER_ESTIMATE, _LEAST_ROOM = 4, 256


class Entries(NamedTuple):
    """Logits at int32 `(rows, ids)` of the flattened batch. An id of -1 is an unused slot."""

    rows: Tensor
    ids: Tensor
    logits: Tensor


def join(parts: Sequence[Entries], like: Tensor) -> Entries:
    none = Entries(*(like.new_empty(0, dtype=t) for t in (torch.int32, torch.int32, like.dtype)))
    return Entries(*(torch.cat(fields) for fields in zip(none, *parts, strict=True)))


def estimate_kept(head: Head, live: Tensor, order: Tensor, threshold: float) -> Tensor:
    """The mean count of kept tokens in a few of the live rows, which come first in `order`.

    A GPU must choose between dense and sparse at its one sync, before the chunks' logits exist. The
    CPU looks at each chunk instead, and needs no estimate.
    """
    if not threshold or _inputs.on_host(live) or live.shape[0] == 0:
        return order.new_zeros(())
    # Steps of the golden ratio, since equal steps could land on one position of each sequence.
    spread = (torch.arange(_PROBED_ROWS, device=live.device) * (math.sqrt(5) - 1) / 2).frac()
    rows = order[(spread * live.sum()).long()]
    logits = head.project(rows)
    stats = head.score(logits, rows, entropy=False).stats
    return _counts(head, logits, rows, stats, threshold)[0].mean().ceil().long()


def _counts(
    head: Head, logits: Tensor, rows: Tensor, stats: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Each row's expected count of kept tokens, and its threshold."""
    counts, thresholds = stats.new_empty(rows.shape), stats.new_full(rows.shape, threshold)
    head.kernels.count_kept(logits[None], head.softmax.of_rows(rows), stats, thresholds, counts)
    return counts, thresholds


class KeptEntries:
    """The tokens kept of each chunk that is peaked enough. Without `uniforms` it keeps none."""

    def __init__(
        self, head: Head, uniforms: Tensor | None, threshold: float, estimate: int
    ) -> None:
        self._head, self._threshold, self._uniforms = head, threshold, uniforms
        self.parts: list[Entries] = []
        rows = head.targets.shape if uniforms is not None else (0,)
        self.thresholds = head.hidden.new_zeros(rows, dtype=head.working_dtype)
        self._on_host = _inputs.on_host(head.targets)
        share = _CPU_SHARE if self._on_host else _GPU_SHARE
        self._most_kept = min(share * head.weight.shape[0], _MOST_KEPT)
        self._unused = 0.0  # of the earlier chunks' allowance
        if estimate > self._most_kept:
            self._uniforms = None
        self._room = max(_ROOM_OVER_ESTIMATE * estimate, _LEAST_ROOM)

    def draw(self, logits: Tensor, rows: Tensor, stats: Tensor, wanted: Tensor) -> bool:
        """Keeps tokens of the chunk's `wanted` rows. False if it has to take the dense path."""
        if self._uniforms is None:
            return False
        head = self._head
        counts, thresholds = _counts(head, logits, rows, stats, self._threshold)
        sizes = (counts.long() + _SPARE) * wanted
        if self._on_host:
            unused = self._unused + (self._most_kept - counts.numpy()[wanted.numpy()]).sum()
            if unused < 0:
                return False
            self._unused, slots = unused, int(sizes.numpy().sum())
        else:
            # If the estimate was far too low, the flattest rows get a threshold at which they fit.
            slots = rows.shape[0] * self._room
            crowded = (sizes.sum() > slots) & (sizes > self._room)
            thresholds = torch.where(crowded, 1 / (self._room - _SPARE), thresholds)
            sizes = torch.where(crowded, self._room, sizes)
        offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        ids, kept = rows.new_full((slots,), -1, dtype=torch.int32), logits.new_zeros(slots)
        softmax, uniforms = head.softmax.of_rows(rows), self._uniforms[rows]
        head.kernels.select_kept(
            logits[None],
            softmax,
            stats,
            thresholds,
            uniforms,
            head.targets[rows],
            offsets,
            ids,
            kept,
        )
        owner = torch.searchsorted(
            offsets[1:-1], torch.arange(slots, device=ids.device), right=True
        )
        self.parts.append(Entries(rows.int()[owner], ids, kept))
        self.thresholds[rows] = thresholds
        return True


def backpropagate(
    head: Head,
    entries: Entries,
    thresholds: Tensor,
    stats: Tensor,
    grad: Upstream,
    chosen_logits: Tensor | None = None,
) -> None:
    """Adds the entries' gradients to the head's sums. The other tensors have a value for each row.

    `thresholds` is 0 for a row whose entries are all of its tokens, or empty if that is every row.
    `chosen_logits` are -inf in the rows that have no entries.
    """
    rows, ids, _ = entries
    if rows.shape[0] == 0:
        return
    slopes = _slopes(head, entries, thresholds, stats, grad)
    unused = (ids < 0) | ~grad.used().index_select(0, rows)
    if chosen_logits is not None:
        parts = (rows, ids, slopes, unused), _onehots(head, grad, chosen_logits)
        rows, ids, slopes, unused = (torch.cat(pair) for pair in zip(*parts, strict=True))
    sums, dtype, rows = head.sums, head.dtype, head.in_hidden(rows)
    if sums.wanted[0]:
        out = sums.hidden.view(-1, head.weight.shape[1])
        by_row = _sparse_rows(rows.masked_fill(unused, -1), ids, slopes, out.shape[0])
        head.kernels.sparse_product(by_row, head.table(head.weight), dtype, True, out)
        del by_row
    if sums.wanted[1] or sums.wanted[2]:
        by_token = _sparse_rows(ids.masked_fill(unused, -1), rows, slopes, head.weight.shape[0])
    if sums.wanted[1]:
        out, accumulate = sums.weight_to_write()
        head.kernels.sparse_product(by_token, head.table(head.hidden), dtype, accumulate, out)
    if sums.wanted[2]:
        ones = stats.new_ones((stats.shape[0], 1))
        head.kernels.sparse_product(by_token, ones, ones.dtype, True, sums.bias[:, None])


def _slopes(
    head: Head, entries: Entries, thresholds: Tensor, stats: Tensor, grad: Upstream
) -> Tensor:
    def per_entry(x: Tensor) -> Tensor:
        return x.index_select(0, entries.rows)

    is_target = entries.ids == per_entry(head.targets)
    return _chosen.slopes(
        entries.logits[:, None],
        head.softmax.of_rows(entries.rows),
        per_entry(stats),
        per_entry(grad.logprobs).where(is_target, 0)[:, None],
        per_entry(grad.total()),
        None if grad.entropy is None else per_entry(grad.entropy),
        per_entry(thresholds).masked_fill(is_target, 0)[:, None] if thresholds.shape[0] else None,
    )[:, 0]


def _onehots(head: Head, grad: Upstream, logits: Tensor) -> tuple[Tensor, ...]:
    """The chosen tokens' own terms, which are exact: rows, ids, slopes, and which are unused."""
    assert grad.chosen is not None
    assert grad.ids is not None
    y = squashed(logits, head.softmax.squash)
    slopes = _chosen.through_softmax(grad.chosen, y, head.softmax)
    ids = grad.ids.clamp(0, head.weight.shape[0] - 1)
    unused = (ids != grad.ids) | (logits == -torch.inf) | (grad.chosen == 0)
    rows = torch.arange(ids.shape[0], dtype=torch.int32, device=ids.device)[:, None]
    return tuple(x.flatten() for x in (rows.expand(ids.shape), ids.int(), slopes, unused))


def _sparse_rows(rows: Tensor, columns: Tensor, values: Tensor, count: int) -> SparseRows:
    """A stable sort fixes the order of each sum. Entries of row -1 end up before the first row."""
    rows, order = rows.sort(stable=True)
    offsets = torch.searchsorted(
        rows, torch.arange(count + 1, dtype=rows.dtype, device=rows.device)
    )
    return SparseRows(offsets, columns.index_select(0, order), values.index_select(0, order))
