"""Run a model on a tree of tokens.

Only attention mixes tokens, so only attention has to know of the tree. It stays one forward call
whatever the batch holds, which keeps DDP and FSDP2 ranks in step.

The tree is cut into blocks: consecutive queries, and the keys that they may see. The model's own
attention function computes each block, so its scale, softcap and sinks hold as they are.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from rlfuse.models._sharing import attention_layers, is_flash, mask_window
from rlfuse.models._tree import Branch, ModelInput, Tree, upload

# Queries in a masked block. Each is also scored against the block's other tokens, mostly in vain,
# but a GPU needs large blocks to be busy.
_CPU_BLOCK, _GPU_BLOCK = 128, 1024

Compute = Callable[..., Tensor]  # of a block, its queries, keys and values, and the sinks


@dataclass(frozen=True)
class Block:
    """`kept` blocks keep their copy of the keys for backward. The others are computed again."""

    queries: slice
    keys: list[Tensor]  # pieces of an index into the tree, as views
    kept: bool = False
    varlen: dict[str, Any] = field(default_factory=dict)


@contextmanager
def model_arguments(lm: Any, batch: ModelInput) -> Iterator[dict[str, Any]]:
    """Yield the keywords with which `lm` computes `batch`."""
    arguments = {"input_ids": batch.input_ids, "use_cache": False}
    if batch.tree is None:
        yield arguments
        return
    config = lm.config.get_text_config()
    attention = TreeAttention(batch.tree, config, attention_layers(lm))
    yield arguments | attention_arguments(TreeHandle(attention), batch.tree.depths[None])
    if len(attention.callers) < min(len(attention.modules), config.num_hidden_layers):
        raise ValueError(
            f"groups can't be used with this {type(lm).__name__}: some of its layers don't pass "
            "their keyword arguments on to transformers' attention interface"
        )


def attention_arguments(attention: Any, positions: Tensor) -> dict[str, Any]:
    """Return the keywords that make a model attend through `attention.attend`."""
    _route_attention()
    return {
        "position_ids": positions,
        # Given four dimensions, transformers builds no mask. Nothing can attend with this one.
        "attention_mask": positions.new_empty(1, 1, 0, 0, dtype=torch.bool),
        "rlfuse_tree": attention,
    }


@functools.cache
def _route_attention() -> None:
    """From now on, attention that is given a tree attends over it, and any other is as it was.

    Checkpointing replays a layer with its arguments, long after our call has returned and maybe
    after other calls. So the arguments alone must decide, and the model's config can't. Registering
    a function wouldn't do either: eager attention is not in the registry.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

    def route(own: Callable[..., Any], *args: Any, rlfuse_tree: Any = None, **options: Any) -> Any:
        if rlfuse_tree is None:
            return own(*args, **options)
        return rlfuse_tree.attend(own, *args, **options)

    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(route, type(registry).get_interface(registry, *args, **kwargs))

    vars(registry)["get_interface"] = get_interface


class TreeAttention:
    """A tree's blocks, for each window that the model has."""

    def __init__(self, tree: Tree, config: Any, modules: list[nn.Module]) -> None:
        self._tree, self.config, self.modules = tree, config, modules
        self._flash = is_flash(config._attn_implementation)
        self._eager = config._attn_implementation == "eager"
        self._places = torch.arange(len(tree.depths), device=tree.depths.device)
        cut = self._varlen_blocks if self._flash else self._masked_blocks
        windows = {None, getattr(config, "sliding_window", None) or None}
        self._blocks = {window: list(cut(window)) for window in windows}
        self.callers: set[int] = set()

    def for_layer(
        self, own: Callable[..., Any], module: nn.Module, options: dict[str, Any]
    ) -> tuple[Compute, list[Block]]:
        """Return how the module attends on a block, `[tokens, heads, D]`, and its blocks."""
        self.callers.add(id(module))
        # Flash attention is told its window. The others find it in the mask.
        window = options.get("sliding_window") if self._flash else mask_window(self.config, module)

        def compute(block: Block, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            count, mask = len(q), None
            if not (block.kept or block.varlen):
                mask = self._mask(block, window, q.dtype)
            elif not block.varlen:  # sdpa aligns a causal triangle with the first key.
                q = nn.functional.pad(q, (0, 0, 0, 0, len(k) - count, 0))
            caller = module if sinks is None else WithSinks(module, sinks)
            extra = block.varlen if sinks is None else {**block.varlen, "s_aux": sinks}
            states = (x.transpose(0, 1)[None] for x in (q, k, v))
            with _without_cudnn():
                output: Tensor = own(caller, *states, mask, **options, **extra)[0]
            return output.squeeze(0)[-count:]

        return compute, self._blocks.get(window, self._blocks[None])

    def _mask(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor:
        tree, keys = self._tree, torch.cat(block.keys)
        queries = self._places[block.queries, None]
        visible = (keys <= queries) & (queries < tree.ends[keys])
        if window:
            visible &= tree.depths[keys] > tree.depths[block.queries, None] - window
        mask = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype)
        return (mask.masked_fill_(visible, 0) if self._eager else visible)[None, None]

    def _path(self, row: int, depth: int, lowest: int, window: int | None) -> Tensor:
        """A row's tokens before `depth`, less those out of sight at depths from `lowest` on."""
        return self._tree.paths[row, max(0, lowest - window + 1) if window else 0 : depth]

    def _masked_blocks(self, window: int | None) -> Iterator[Block]:
        """For sdpa and eager attention."""
        size = _CPU_BLOCK if self._places.is_cpu else _GPU_BLOCK

        for branches in _bundles(self._tree.branches, _length, size):
            row, shared, start, stop = branches[0]
            length = shared + stop - start
            # sdpa skips half of a causal square and nothing of a mask, so a branch that is a third
            # of its row attends faster as the whole row. That also bounds the copy of its keys.
            fits = not window or length <= window
            if not self._eager and fits and stop - start >= max(length / 3, size):
                yield Block(slice(start, stop), [self._tree.paths[row, :length]], kept=True)
                continue
            stop = branches[-1].stop
            count = math.ceil((stop - start) / size)
            for a, b in pairwise(start + (stop - start) * i // count for i in range(count + 1)):
                # A query's ancestors are in its block, or are ancestors of the block's first token.
                depth = shared + a - start
                lowest = min([depth, *(branch.shared for branch in branches[1:])])
                keys = [self._path(row, depth, lowest, window), self._places[a:b]]
                yield Block(slice(a, b), keys)

    def _varlen_blocks(self, window: int | None) -> Iterator[Block]:
        """For flash attention, which aligns a causal triangle with the last key."""
        keys = {
            x: self._path(x.row, x.shared + _length(x), x.shared, window)
            for x in self._tree.branches
        }
        calls = _bundles(self._tree.branches, lambda x: len(keys[x]), 2 * len(self._places))
        for branches in calls:
            pieces = [keys[branch] for branch in branches]
            varlen: dict[str, Any] = {}
            for name, lengths in (("q", [*map(_length, branches)]), ("k", [*map(len, pieces)])):
                bounds = np.cumsum([0, *lengths], dtype=np.int32)
                varlen[f"cu_seq_lens_{name}"] = upload(bounds, self._places.device)
                varlen[f"max_length_{name}"] = max(lengths)
            yield Block(
                slice(branches[0].start, branches[-1].stop), pieces, len(calls) == 1, varlen
            )


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's attention plans anew for each shape, and hardly two blocks have the same."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def _length(branch: Branch) -> int:
    return branch.stop - branch.start


def _bundles(
    branches: list[Branch], size_of: Callable[[Branch], int], most: int
) -> list[list[Branch]]:
    """Put neighbours together while their sizes add up to at most `most`."""
    bundles: list[list[Branch]] = []
    room = 0
    for branch in branches:
        if size_of(branch) > room:
            bundles.append([])
            room = most
        bundles[-1].append(branch)
        room -= size_of(branch)
    return bundles


class WithSinks:
    """An attention module with other sinks, since eager attention reads them off its module."""

    def __init__(self, module: nn.Module, sinks: Tensor) -> None:
        self._module, self.sinks = module, sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class TreeHandle:
    """What the layers are given. Not a dataclass, which FSDP2 would copy as it casts their inputs.

    A compiled graph must not depend on the tree's shape, nor on the layer, since one graph may
    serve all layers. So it holds an op that finds both by tensors. The graph saves those for
    backward, which keeps the tree alive until then.
    """

    def __init__(self, attention: TreeAttention) -> None:
        self._attention, self._key = attention, torch.zeros(1, dtype=torch.long, device="cpu")
        _trees[self._key.untyped_storage()] = attention
        with torch.inference_mode(False):  # An earlier call may yet be replayed with these.
            for number, module in enumerate(attention.modules):
                vars(module)["_rlfuse_layer"] = torch.tensor([number], device="cpu")

    def attend(
        self,
        own: Callable[..., Any],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor | None = None,
        s_aux: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """A transformers attention function: `[1, heads, N, D]` in, `[1, N, heads, D]` out."""
        states = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
        if torch.compiler.is_compiling():
            layer = self._key, module._rlfuse_layer, _autocast_dtype(query)
            output = _attention_op(*states, s_aux, *layer, *map(options.get, _OPTIONS))
        else:
            output = _attend(*self._attention.for_layer(own, module, options), states, s_aux)
        return output[None], None


def _attend(
    compute: Compute, blocks: list[Block], states: list[Tensor], sinks: Tensor | None
) -> Tensor:
    kept = [block for block in blocks if block.kept]
    others = [block for block in blocks if not block.kept]
    outputs: dict[bool, Iterator[Tensor]] = {}
    if kept:
        # One split and one gather, since each has a backward as large as the tree.
        queries = states[0].split([x.queries.stop - x.queries.start for x in blocks])
        index = torch.cat([piece for block in kept for piece in block.keys])
        lengths = [sum(map(len, block.keys)) for block in kept]
        keys, values = (iter(x.index_select(0, index).split(lengths)) for x in states[1:])
        outputs[True] = (
            compute(block, q, next(keys), next(values), sinks)
            for block, q in zip(blocks, queries, strict=True)
            if block.kept
        )
    if others:
        outputs[False] = iter(RecomputedBlocks.apply(compute, others, *states, sinks))
    return torch.cat([next(outputs[block.kept]) for block in blocks])


class RecomputedBlocks(torch.autograd.Function):
    """Gathers one block's keys at a time, in forward and again in backward.

    torch's checkpoint would do that too, but would give each block a gradient as large as the tree,
    and add those up in half precision.
    """

    @staticmethod
    def forward(
        ctx: Any, compute: Compute, blocks: list[Block], *inputs: Any
    ) -> tuple[Tensor, ...]:
        ctx.layer = compute, blocks, _autocast_dtype(inputs[0])
        ctx.save_for_backward(*inputs)
        return tuple(compute(block, *_inputs_of(block, inputs)) for block in blocks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        compute, blocks, autocast = ctx.layer
        sums = _gradients(compute, blocks, autocast, ctx.saved_tensors, grads)
        return None, None, *sums, *[None] * (4 - len(sums))


def _inputs_of(block: Block, inputs: Sequence[Any]) -> list[Any]:
    query, key, value, sinks = inputs
    index = torch.cat(block.keys)
    return [query[block.queries], key.index_select(0, index), value.index_select(0, index), sinks]


def _gradients(
    compute: Compute,
    blocks: list[Block],
    autocast: torch.dtype | None,
    inputs: Sequence[Any],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """Of the queries, keys, values and, if there are any, the sinks."""
    given = [x for x in inputs if x is not None]
    sums = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in given]
    for block, grad in zip(blocks, grads, strict=True):
        parts = [x if x is None else x.detach().requires_grad_() for x in _inputs_of(block, inputs)]
        with torch.enable_grad(), _autocast(grad, autocast):
            output = compute(block, *parts)
        leaves = [x for x in parts if x is not None]
        slopes = torch.autograd.grad(output, leaves, grad, materialize_grads=True)
        sums[0][block.queries] = slopes[0]
        for total, slope in zip(sums[1:3], slopes[1:3], strict=True):
            total.index_add_(0, torch.cat(block.keys), slope.to(total.dtype))
        for total, slope in zip(sums[3:], slopes[3:], strict=True):
            total += slope
    return [total.to(x.dtype) for total, x in zip(sums, given, strict=True)]


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _autocast(x: Tensor, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(x.device.type, dtype, enabled=dtype is not None)


# Under torch.compile, where every block is computed again in backward.

_trees: WeakKeyDictionary[torch.UntypedStorage, TreeAttention] = WeakKeyDictionary()
_OPTIONS = "scaling", "softcap", "sliding_window"
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor tree, Tensor layer, "
    "ScalarType? autocast, float? scaling, float? softcap, int? sliding_window"
)


def _find_layer(tree: Tensor, layer: Tensor, *numbers: Any) -> tuple[Compute, list[Block]]:
    attention = _trees[tree.untyped_storage()]
    module = attention.modules[int(layer)]
    family = sys.modules[type(module).forward.__module__]
    name = attention.config._attn_implementation
    own = family.ALL_ATTENTION_FUNCTIONS.get_interface(name, family.eager_attention_forward)
    options = {key: x for key, x in zip(_OPTIONS, numbers, strict=True) if x is not None}
    return attention.for_layer(own, module, options)


@torch.library.custom_op(
    "rlfuse::tree_attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
def _attention_op(*arguments: Any) -> Tensor:
    inputs, (tree, layer, autocast, *numbers) = arguments[:4], arguments[4:]
    compute, blocks = _find_layer(tree, layer, *numbers)
    output = _allocate_output(*arguments)
    with _autocast(output, autocast):
        for block in blocks:
            output[block.queries] = compute(block, *_inputs_of(block, inputs))
    return output


@torch.library.custom_op(
    "rlfuse::tree_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
)
def _gradient_op(grad: Tensor, *arguments: Any) -> list[Tensor]:
    inputs, (tree, layer, autocast, *numbers) = arguments[:4], arguments[4:]
    compute, blocks = _find_layer(tree, layer, *numbers)
    with torch.inference_mode(False), torch.no_grad():  # Inside an op, autograd is switched off.
        return _gradients(compute, blocks, autocast, inputs, [grad[x.queries] for x in blocks])


def _allocate_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty((*query.shape[:2], value.shape[2]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.numbers = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sums = _gradient_op(grad, *ctx.saved_tensors, *ctx.numbers)
    return *sums, *[None] * (6 + len(ctx.numbers) - len(sums))


_attention_op.register_fake(_allocate_output)
_attention_op.register_autograd(_backward, setup_context=_save)
_gradient_op.register_fake(
    lambda _, *rest: [x.new_empty(x.shape) for x in rest[:4] if x is not None]
)
