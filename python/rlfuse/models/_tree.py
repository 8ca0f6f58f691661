"""Arrange a padded batch as the tokens that the model has to compute.

Rows lose their padding and start at position 0. A causal model then needs no attention mask, and
left padding is right for every family, recurrent ones included.

Rows that begin alike become one sequence: their trie, depth first. There a token comes after its
ancestors, and its descendants follow it without a gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlfuse.ops import GroupIds, IndexedHidden, group_numbers

Groups = GroupIds | Literal["auto"]

# Attention over a tree costs more than over rows, so a smaller saving doesn't pay.
_LEAST_SAVING = 1 / 16


class Branch(NamedTuple):
    """The end of a row, from where it leaves the rows before it."""

    row: int
    shared: int  # the row's tokens that come before the branch
    start: int  # where the branch lies in the tree
    stop: int


@dataclass(frozen=True)
class Tree:
    branches: list[Branch]
    paths: Tensor  # [B, L], where each row's tokens lie in the tree
    depths: Tensor  # [N], each token's position in its rows
    ends: Tensor  # [N], where each token's descendants end


@dataclass(frozen=True)
class ModelInput:
    """What the model computes, and where each position of the batch finds its hidden state."""

    input_ids: Tensor  # [B, L] padded on the right, or a tree's [1, N]
    source: Tensor  # [B, T], into the flattened `input_ids`
    live: Tensor  # [B, T], the positions of the batch to score
    live_count: int
    tree: Tree | None = None

    def hidden_before_each_token(self, hidden: Tensor) -> IndexedHidden:
        if hidden.shape[:-1] != self.input_ids.shape:
            raise ValueError(
                f"the model made hidden states {list(hidden.shape)} from tokens "
                f"{list(self.input_ids.shape)}; models that add tokens of their own, as prompt "
                "tuning does, aren't supported"
            )
        return IndexedHidden(hidden.flatten(0, 1), self.source, self.live_count)


def trie_order(
    rows: Sequence[Any], groups: Sequence[int] | None = None
) -> tuple[list[int], list[int]]:
    """Return the rows' indices in the order of their trie, and each one's shared length.

    `shared[i]` counts the tokens with which row `order[i]` begins like row `order[i - 1]`. So any
    stretch of `order` holds all the tokens of its first row, and `len(row) - shared[i]` more for
    each later one. Rows are lists or arrays of token ids; those of different `groups` share none.
    """
    arrays = [np.asarray(row, np.int64) for row in rows]
    numbers = [0] * len(arrays) if groups is None else groups
    order = sorted(range(len(arrays)), key=lambda row: (numbers[row], arrays[row].tobytes()))
    shared = [0] * len(order)
    for place, (before, row) in enumerate(pairwise(order), 1):
        if numbers[before] == numbers[row]:
            length = min(len(arrays[before]), len(arrays[row]))
            differs = arrays[before][:length] != arrays[row][:length]
            shared[place] = int(differs.argmax()) if differs.any() else length
    return order, shared


def computed_tokens(rows: int, longest: int, total: int, unique: int) -> int:
    """Count the tokens that the model gets for rows that may share: their tree's, or all padded."""
    pays = unique < total and unique <= (1 - _LEAST_SAVING) * rows * longest
    return unique if pays else rows * longest


def arrange(
    input_ids: Tensor,
    real: Tensor,
    wanted: Tensor,
    groups: Groups | None,
    share: bool,
    device: torch.device,
) -> ModelInput:
    """Keep each row's `real` tokens up to the last that predicts a `wanted` one, on `device`.

    That takes one sync, unless the batch is on the host.
    """
    count, width = input_ids.shape
    position = real.cumsum(1) - 1
    live = wanted & real & (position > 0)
    lengths = (position * live).amax(1)
    previous = (position - 1) * live
    # All that isn't needed goes to a spare column.
    column = torch.where(real & (position < lengths[:, None]), position, width)
    tokens = input_ids.new_zeros(count, width + 1).scatter_(1, column, input_ids)

    # Copies arrive in order, so waiting for the last one waits for all.
    host_tokens = tokens.to("cpu", non_blocking=True) if share else None
    if isinstance(groups, Tensor):
        groups = groups.to("cpu", non_blocking=groups.device == input_ids.device)
    *host_lengths, live_count = torch.cat([lengths, live.sum()[None]]).tolist()

    previous, live = (x.to(device, non_blocking=True) for x in (previous, live))
    longest = max(*host_lengths, 1)
    auto = isinstance(groups, str) and groups == "auto"
    numbers = None if groups is None or auto else group_numbers(groups, count)
    if host_tokens is not None:
        rows = [row[:n] for row, n in zip(host_tokens.numpy(), host_lengths, strict=True)]
        order, shared = trie_order(rows, numbers)
        total = sum(host_lengths)
        if computed_tokens(count, longest, total, total - sum(shared)) < count * longest:
            packed, tree = build_tree(rows, order, shared, device)
            source = tree.paths.gather(1, previous)
            return ModelInput(packed.to(input_ids.dtype)[None], source, live, live_count, tree)
    starts = torch.arange(count, device=device)[:, None] * longest
    tokens = tokens[:, :longest].contiguous().to(device, non_blocking=True)
    return ModelInput(tokens, starts + previous, live, live_count)


def build_tree(
    rows: list[np.ndarray], order: list[int], shared: list[int], device: torch.device
) -> tuple[Tensor, Tree]:
    """Return the tree's tokens, and the tree."""
    tokens, depths, ends = np.empty((3, sum(map(len, rows)) - sum(shared)), np.int64)
    paths = np.zeros((len(rows), max(map(len, rows))), np.int64)
    branches: list[Branch] = []
    before, stop = order[0], 0
    for row, common in zip(order, shared, strict=True):
        length = len(rows[row])
        start, stop = stop, stop + length - common
        paths[row, :common] = paths[before, :common]
        paths[row, common:length] = np.arange(start, stop)
        tokens[start:stop], depths[start:stop] = rows[row][common:], np.arange(common, length)
        ends[paths[row, :length]] = stop
        if common and common == len(rows[before]):  # The row only extends the one before it.
            branches[-1] = branches[-1]._replace(row=row, stop=stop)
        elif length:
            branches.append(Branch(row, common, start, stop))
        before = row
    packed, *parts = (upload(x, device) for x in (tokens, paths, depths, ends))
    return packed, Tree(branches, *parts)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)
