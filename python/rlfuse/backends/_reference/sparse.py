"""Choosing the tokens of a sampled gradient, and the head's products with a sparse operand."""

import torch
from torch import Tensor

from rlfuse.backends._interface import Softmax, SparseRows
from rlfuse.backends._reference.vocabulary import probabilities
from rlfuse.backends._segments import row_sums

# The entries whose rows of a table are held at once.
_ENTRIES = 8192


def _chances(logits: Tensor, softmax: Softmax, stats: Tensor, thresholds: Tensor) -> Tensor:
    return (probabilities(logits, softmax, stats) / thresholds[:, None]).clamp(max=1).nan_to_num()


def count_kept(
    logits: Tensor, softmax: Softmax, stats: Tensor, thresholds: Tensor, counts: Tensor
) -> None:
    counts.copy_(row_sums(_chances(logits, softmax, stats, thresholds)))


def select_kept(
    logits: Tensor,
    softmax: Softmax,
    stats: Tensor,
    thresholds: Tensor,
    uniforms: Tensor,
    targets: Tensor,
    offsets: Tensor,
    ids: Tensor,
    kept_logits: Tensor,
) -> None:
    width, device = logits.shape[-1], logits.device
    is_target = torch.arange(width, device=device) == targets[:, None]
    chances = torch.where(is_target, 1, _chances(logits, softmax, stats, thresholds))
    # In whole multiples of 2^-30, a chance of 1 is sure to pass exactly one whole number.
    sums = (chances * 2**30).round().long().cumsum(1) + (uniforms * 2**30).long()[:, None]
    filled = (offsets[:-1, None] + (sums >> 30)).minimum(offsets[1:, None]).flatten()
    slots = torch.arange(ids.shape[0], device=device)
    token = torch.searchsorted(filled, slots, right=True).clamp(max=filled.shape[0] - 1)
    taken = (offsets[token // width] <= slots) & (slots < filled[token])
    ids.copy_(torch.where(taken, token % width, ids))
    kept_logits.copy_(torch.where(taken, logits.flatten()[token], kept_logits))


def sampled_dots(hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, out: Tensor) -> None:
    for row, id_, dots in zip(*(x.split(_ENTRIES) for x in (rows, ids, out)), strict=True):
        products = hidden[row].to(out.dtype) * weight[id_].to(hidden.dtype).to(out.dtype)
        dots.copy_(torch.where(id_ < 0, -torch.inf, row_sums(products)))


def sparse_product(
    sparse: SparseRows, table: Tensor, rounding: torch.dtype, accumulate: bool, out: Tensor
) -> None:
    product = torch.nn.functional.embedding_bag(
        sparse.columns.long().clamp(min=0),
        table.to(rounding).to(out.dtype),
        # One more bag takes the entries before the first row's.
        torch.nn.functional.pad(sparse.offsets[:-1], (1, 0)),
        mode="sum",
        per_sample_weights=sparse.values,
    )[1:]
    out.add_(product) if accumulate else out.copy_(product)
