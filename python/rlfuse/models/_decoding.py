"""Extend many answers a token at a time, with a prompt's keys held once for all of its answers.

The prompts go through the model as one tree. From then on a row attends to its prompt's keys and to
its own, which grow in place, under one softmax. No transformers cache takes part.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlfuse.models._attention import TreeAttention, TreeHandle, attention_arguments
from rlfuse.models._sharing import attention_layers, mask_window, sharing_obstacle
from rlfuse.models._tree import build_tree, trie_order, upload
from rlfuse.ops import has_mixed_matmul

_LEAST_GROWTH = 64  # tokens


class TreeDecoder:
    """`logits`, `[rows, V]`, are those of each row's next token."""

    @staticmethod
    def suits(lm: Any) -> bool:
        # Latent attention caches a small fraction of the keys that its attention function gets.
        latent = getattr(lm.config.get_text_config(), "kv_lora_rank", None)
        return not latent and sharing_obstacle(lm, lm) is None

    @torch.inference_mode()
    def __init__(self, lm: Any, prompts: Sequence[Sequence[int]], sources: Sequence[int]) -> None:
        """Row `i` answers `prompts[sources[i]]`."""
        self._lm, self._device, self._config = lm, lm.device, lm.config.get_text_config()
        self._layers: dict[nn.Module, LayerCache] = {}
        self._count = 0  # of tokens in each answer

        # Each prompt attends for as many rows as the fullest. So one that has more rows than the
        # mean is held several times, which at most doubles the keys and the work.
        rows = np.asarray(sources)
        copies = np.stack([rows, _places(rows) // math.ceil(len(rows) / len(prompts))], 1)
        held, owners = np.unique(copies, axis=0, return_inverse=True)
        self._owners, held = owners.flatten(), held[:, 0]
        lengths = np.array([len(prompt) for prompt in prompts])
        self._lengths = lengths[held]

        arrays = [np.asarray(prompt, np.int64) for prompt in prompts]
        tokens, tree = build_tree(arrays, *trie_order(arrays), self._device)
        # Padded on the left, so that a window cuts every prompt at the same column.
        columns = np.arange(-lengths.max(), 0) + lengths[:, None]
        paths = tree.paths.gather(1, upload(columns.clip(min=0), self._device))
        self._paths = paths[upload(held, self._device)]
        self._prefill = TreeHandle(TreeAttention(tree, self._config, attention_layers(lm)))
        logits = self._forward(tokens[None], tree.depths[None], paths[:, -1])
        self.logits = logits[0, upload(rows, self._device)]
        self._index_rows()

    @torch.inference_mode()
    def keep(self, rows: Sequence[int]) -> list[int]:
        """Drop all other rows, and return these in their new order."""
        order = _fill_gaps(np.asarray(rows))
        prompts = _fill_gaps(np.unique(self._owners[order]))
        row_moves, prompt_moves = (_moves(x, self._device) for x in (order, prompts))
        for layer in self._layers.values():
            layer.answers = _moved(layer.answers, len(order), row_moves, self._count)
            layer.prompts = _moved(layer.prompts, len(prompts), prompt_moves, None)
        numbers = np.empty(len(self._lengths), np.int64)
        numbers[prompts] = np.arange(len(prompts))
        self._owners, self._lengths = numbers[self._owners[order]], self._lengths[prompts]
        self._index_rows()
        return order.tolist()

    @torch.inference_mode()
    def step(self, tokens: Tensor) -> None:
        """Add a token to each row."""
        self._count += 1
        self.logits = self._forward(tokens[:, None], self._starts + (self._count - 1), 1)[:, 0]

    def _forward(self, ids: Tensor, positions: Tensor, wanted: Tensor | int) -> Tensor:
        arguments = attention_arguments(self, positions)
        output = self._lm(input_ids=ids, use_cache=False, logits_to_keep=wanted, **arguments)
        return output.logits.float()

    def _index_rows(self) -> None:
        lengths = self._lengths[self._owners, None]
        self._starts, self._width = upload(lengths, self._device), int(lengths.max())
        padding = np.where(np.arange(-self._width, 0) < -lengths, -np.inf, 0).astype(np.float32)
        self._padding = upload(padding[:, None], self._device)
        self._regroupings: dict[int, tuple[Tensor, Tensor]] = {}

    def _regrouping(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return indices from `[rows, heads]` to `[prompts, heads, places]`, and back."""
        if heads not in self._regroupings:
            places = _places(self._owners)[:, None]
            size = places.max() + 1
            back = ((self._owners[:, None] * heads + np.arange(heads)) * size + places).flatten()
            forth = np.zeros(len(self._lengths) * heads * size, np.int64)
            forth[back] = np.arange(len(back))
            self._regroupings[heads] = upload(forth, self._device), upload(back, self._device)
        return self._regroupings[heads]

    def attend(
        self,
        own: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """A transformers attention function."""
        if not self._count:
            window = mask_window(self._config, module)
            self._layers[module] = LayerCache(key, value, self._paths, len(self._owners), window)
            return self._prefill.attend(own, module, query, key, value, *mask, **options)

        layer, (rows, heads) = self._layers[module], key.shape[:2]
        keys, values = layer.append(key, value, self._count)
        seen = max(0, min(self._width, layer.window - self._count))
        prompt_keys, prompt_values = layer.last_of_prompts(seen)
        forth, back = self._regrouping(heads)

        def by_prompt(x: Tensor, states: Tensor) -> Tensor:
            """Multiply each row's `x` with its prompt's `states`."""
            product = _product(x.index_select(0, forth).view(len(states), -1, x.shape[2]), states)
            return product.view(len(forth), x.shape[1], -1).index_select(0, back)

        # The query heads that share a key head are the rows of one matrix.
        queries = query.reshape(rows * heads, -1, query.shape[3]).to(keys.dtype)
        scores = _product(queries, keys.mT)
        if seen:
            scores = torch.cat([by_prompt(queries, prompt_keys.mT), scores], 2)
        scores = scores.view(rows, query.shape[1], -1)
        scores *= options.get("scaling") or query.shape[3] ** -0.5
        if softcap := options.get("softcap"):
            scores.div_(softcap).tanh_().mul_(softcap)
        scores[..., :seen] += self._padding[..., self._width - seen :]
        if (sinks := options.get("s_aux")) is not None:
            scores = torch.cat([scores, sinks[:, None].expand(rows, -1, 1)], 2)
        weights = scores.softmax(2).to(values.dtype).view(*queries.shape[:2], -1)
        output = _product(weights[..., seen : seen + values.shape[1]], values)
        if seen:
            output += by_prompt(weights[..., :seen], prompt_values)
        return output.view(rows, 1, query.shape[1], -1).to(value.dtype), None


class LayerCache:
    """Keys and values, `[prompts or rows, heads, tokens, D]`. A window's go round in a ring."""

    def __init__(
        self, key: Tensor, value: Tensor, paths: Tensor, rows: int, window: int | None
    ) -> None:
        self.window = window or 2**62
        # Scores in half precision would be far less exact than the learner's fused attention.
        dtype = value.dtype
        if not (dtype.itemsize == 2 and has_mixed_matmul(value.device, dtype)):
            dtype = torch.promote_types(dtype, torch.float32)
        paths = paths[:, -self.window :]
        self.prompts = [x[0, :, paths].transpose(0, 1).contiguous().to(dtype) for x in (key, value)]
        self.answers = [x.new_empty(rows, x.shape[1], 0, x.shape[3]) for x in self.prompts]

    def append(self, key: Tensor, value: Tensor, count: int) -> list[Tensor]:
        """Add each row's token number `count`, from 1. Returns `[rows * heads, tokens, D]`."""
        place = (count - 1) % self.window
        if place == self.answers[0].shape[2]:
            more = min(max(_LEAST_GROWTH, place // 4), self.window - place)
            self.answers = [nn.functional.pad(x, (0, 0, 0, more)) for x in self.answers]
        for states, new in zip(self.answers, (key, value), strict=True):
            states[:, :, place : place + 1] = new
        return [x.flatten(0, 1)[:, :count] for x in self.answers]

    def last_of_prompts(self, count: int) -> list[Tensor]:
        return [x.flatten(0, 1)[:, x.shape[2] - count :] for x in self.prompts]


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32) if b.dtype.itemsize == 2 else torch.bmm(a, b)


def _places(owners: np.ndarray) -> np.ndarray:
    """Number the rows of each owner from 0."""
    order = owners.argsort(kind="stable")
    return (np.arange(len(owners)) - np.searchsorted(owners[order], owners[order]))[order.argsort()]


def _fill_gaps(kept: np.ndarray) -> np.ndarray:
    """Order `kept` so that few of them move: the last take the places of those that left."""
    order = np.arange(len(kept))
    order[~np.isin(order, kept)] = kept[kept >= len(kept)]
    return order


def _moves(order: np.ndarray, device: torch.device) -> Tensor:
    """Return `[2, moves]`: where to, and from where."""
    targets = np.flatnonzero(order != np.arange(len(order)))
    return upload(np.stack([targets, order[targets]]), device)


def _moved(states: list[Tensor], size: int, moves: Tensor, tokens: int | None) -> list[Tensor]:
    if moves.numel():
        for x in states:
            x[moves[0], :, :tokens] = x[moves[1], :, :tokens]
    return [x[:size] for x in states]
