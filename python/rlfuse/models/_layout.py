"""Arrange a padded batch as the tokens that the model has to compute.

Rows lose their padding and start at position 0. A causal model then needs no attention mask, and
left padding is right for every family, recurrent ones included.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Each row's real tokens, as far as the last one whose output is needed."""

    tokens: Tensor  # [B, L], padded on the right
    lengths: Tensor  # [B]
    live: Tensor  # [B, T], the positions of the batch to score
    previous: Tensor  # [B, T], the column of `tokens` that predicts each live position


@dataclass(frozen=True)
class Block:
    """One batched attention call, as indices into the packed tokens."""

    queries: Tensor  # [n, Q]
    keys: Tensor  # [n, K]
    visible: Tensor | None = None  # [n, 1, Q, K]; None is plain causal attention


@dataclass(frozen=True)
class Packing:
    """How attention finds the rows among packed tokens."""

    position_ids: Tensor  # [1, N]
    blocks: tuple[Block, ...]
    order: Tensor  # [N], each token's place among all blocks' queries


@dataclass(frozen=True)
class ModelInput:
    """The model's input, and where each position of the batch finds its hidden state."""

    input_ids: Tensor
    source: Tensor  # [B, T], into the flattened `input_ids`
    packing: Packing | None = None

    def hidden_before_each_token(self, hidden: Tensor) -> Tensor:
        if hidden.shape[:-1] != self.input_ids.shape:
            raise ValueError(
                f"the model made hidden states {list(hidden.shape)} from tokens "
                f"{list(self.input_ids.shape)}; models that add tokens of their own, as prompt "
                "tuning does, aren't supported"
            )
        return take(hidden.flatten(0, 1), self.source)


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, with a backward that adds in a fixed order on the CPU."""
    return values.index_select(0, index.flatten()).unflatten(0, tuple(index.shape))


def trim_rows(input_ids: Tensor, real: Tensor, wanted: Tensor) -> Rows:
    position = real.cumsum(1) - 1
    live = wanted & real & (position > 0)
    lengths = (position * live).amax(1)
    width = max(int(lengths.max()), 1)
    real_first = torch.argsort(~real, dim=1, stable=True)[:, :width]
    needed = torch.arange(width, device=input_ids.device) < lengths[:, None]
    return Rows(input_ids.gather(1, real_first) * needed, lengths, live, (position - 1) * live)


def group_numbers(groups: Tensor | Sequence[Hashable] | int, rows: int) -> list[int]:
    """Number each row's group from 0."""
    if isinstance(groups, Integral | int):
        if groups < 1 or rows % groups:
            raise ValueError(f"groups must divide the {rows} rows into equal groups, got {groups}")
        return [row // groups for row in range(rows)]
    if isinstance(groups, Tensor) and groups.ndim != 1:
        raise ValueError(f"groups must be [{rows}], one id per row, got {list(groups.shape)}")
    ids = groups.tolist() if isinstance(groups, Tensor) else list(groups)
    if len(ids) != rows:
        raise ValueError(f"groups must have one id for each of the {rows} rows, got {len(ids)}")
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(group, len(numbers)) for group in ids]


def padded_layout(rows: Rows) -> ModelInput:
    count, width = rows.tokens.shape
    starts = torch.arange(count, device=rows.tokens.device)[:, None] * width
    return ModelInput(rows.tokens, starts + rows.previous)


def shared_layout(rows: Rows, groups: list[int]) -> ModelInput | None:
    """Pack the rows into one, with each group's common start once. None if none has one."""
    tokens, lengths = rows.tokens, rows.lengths
    device = tokens.device
    row = torch.arange(len(tokens), device=device)
    column = torch.arange(tokens.shape[1], device=device)
    needed = column < lengths[:, None]

    # A group's longest row leads it, and holds the prompt.
    leaders: dict[int, int] = {}
    for index in lengths.argsort(descending=True, stable=True).tolist():
        leaders.setdefault(groups[index], index)
    leader = torch.tensor([leaders[group] for group in groups], device=device)
    agreed = ((tokens == tokens[leader]) | ~needed).cumprod(1).sum(1)
    prompt = lengths.scatter_reduce(0, leader, agreed, "amin")[leader].minimum(lengths)
    in_prompt = column < prompt[:, None]
    borrowed = in_prompt & (leader != row)[:, None]
    if not borrowed.any():
        return None

    own = needed & ~borrowed
    packed = (own.flatten().cumsum(0) - 1).clamp(min=0).view_as(own)
    packed = torch.where(borrowed, packed[leader], packed)
    blocks, place = _attention_blocks(packed, prompt, lengths, leader)
    packing = Packing(column.expand_as(own)[own][None], blocks, place[own])
    return ModelInput(tokens[own][None], packed.gather(1, rows.previous), packing)


def _attention_blocks(
    packed: Tensor, prompt: Tensor, lengths: Tensor, leader: Tensor
) -> tuple[tuple[Block, ...], Tensor]:
    """Return the cheaper way to attend, and each (row, column)'s place among its queries."""
    count, width = packed.shape
    row = torch.arange(count, device=packed.device)[:, None]
    column = torch.arange(width, device=packed.device)
    leaders, group = leader.unique(return_inverse=True)
    prompt_width = int(prompt.max())
    answer_width = max(int((lengths - prompt).max()), 1)

    # Causal kernels skip half of their square, but a kernel that is given a mask skips nothing.
    # So answers that are longer than their prompt attend faster as whole causal rows.
    split_cost = len(leaders) * prompt_width**2 / 2 + count * answer_width * width
    if split_cost >= count * width**2 / 2:
        return (Block(packed, packed),), row * width + column

    prompts = packed[leaders, :prompt_width]
    answer_columns = (prompt[:, None] + column[:answer_width]).clamp(max=width - 1)
    visible = column <= answer_columns[:, None, :, None]
    place = torch.where(
        column < prompt[:, None],
        group[:, None] * prompt_width + column,
        prompts.numel() + row * answer_width + column - prompt[:, None],
    )
    answers = Block(packed.gather(1, answer_columns), packed, visible)
    return (Block(prompts, prompts), answers), place
