"""Run a model on packed tokens in which each group's prompt appears once.

Only attention mixes tokens, so only attention has to know of the packing. It stays one forward call
whatever the batch holds, which keeps DDP and FSDP2 ranks in step.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlfuse.models._layout import Block, ModelInput, Packing, take

# Families in which tokens meet only in attention and positions come only from `position_ids`.
# The tests compare each one's shared gradients with its own.
FAMILIES = (
    "cohere",
    "cohere2",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
_IMPLEMENTATION = "rlfuse_shared_prompt"

_reported: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def can_share(model: nn.Module, lm: Any, longest_row: int) -> bool:
    """Return whether sharing is exact. If not, say why, once per model and reason."""
    reason = sharing_obstacle(model, lm, longest_row)
    if reason is not None and reason not in _reported.setdefault(lm, set()):
        _reported[lm].add(reason)
        warnings.warn(f"prompts run unshared, once per row, because {reason}", stacklevel=5)
    return reason is None


def sharing_obstacle(model: nn.Module, lm: Any, longest_row: int) -> str | None:
    config = lm.config
    code = type(lm.base_model).forward.__module__
    if config.model_type not in FAMILIES or not code.startswith("transformers.models."):
        return f"sharing isn't known to be exact for {type(lm).__name__}"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"the attention is {config._attn_implementation}, not sdpa or eager"
    window = getattr(config, "sliding_window", None)
    if window and longest_row > window:
        return f"rows are longer than the sliding window of {window} tokens"
    for module in model.modules():
        if not all(map(_is_plain_lora, _adapters(module))):
            return "the model has an adapter other than plain LoRA"
        if torch.is_grad_enabled() and _is_checkpointed(module):
            return "gradient checkpointing is on"
        if module.training and _is_random(module):
            return "dropout is on (model.eval() turns it off)"
    return None


def _adapters(module: nn.Module) -> Iterable[Any]:
    # PEFT keeps the configs of prompt-learning adapters under the second name.
    attributes = vars(module)
    return (attributes.get("peft_config") or attributes.get("_peft_config") or {}).values()


def _is_plain_lora(adapter: Any) -> bool:
    return adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None)


def _is_checkpointed(module: nn.Module) -> bool:
    by_transformers = module.training and vars(module).get("gradient_checkpointing", False)
    return by_transformers or "_checkpoint_wrapped_module" in module._modules


def _is_random(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any(
        isinstance(rate, float) and rate > 0 and ("dropout" in name or "jitter" in name)
        for name, rate in vars(module).items()
    )


@contextmanager
def shared_attention(lm: Any, layout: ModelInput) -> Iterator[dict[str, Any]]:
    """Have `lm` attend as `layout` says, when its forward is given the yielded arguments."""
    if layout.packing is None:
        yield {}
        return
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _dispatch)
    eager = lm.config._attn_implementation == "eager"
    attend = partial(_attend, layout.packing, eager, torch.is_grad_enabled())
    with attending(lm.config, _IMPLEMENTATION):
        yield {"position_ids": layout.packing.position_ids, "rlfuse_attend": attend}


@contextmanager
def attending(config: Any, implementation: str) -> Iterator[None]:
    original = config._attn_implementation
    if original == implementation:  # Setting it would also overwrite the sub-models' choices.
        yield
        return
    config._attn_implementation = implementation
    try:
        yield
    finally:
        config._attn_implementation = original


def _dispatch(*args: Any, rlfuse_attend: Callable[..., Any], **options: Any) -> Any:
    return rlfuse_attend(*args, **options)


def _attend(
    packing: Packing,
    eager: bool,
    needs_grad: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A transformers attention function: `[1, heads, N, D]` in, `[1, N, heads, D]` out."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if needs_grad and not torch.is_grad_enabled():
        # Backward would replay this layer after the model has its own attention back.
        raise ValueError("groups can't be used with this kind of gradient checkpointing")
    attention = sdpa_attention_forward
    if eager:
        attention = sys.modules[type(module).__module__].eager_attention_forward

    def rows(states: Tensor, index: Tensor) -> Tensor:
        return take(states[0].transpose(0, 1), index).transpose(1, 2)

    outputs = []
    for block in packing.blocks:
        mask = _additive_mask(block, query.dtype) if eager else block.visible
        states = rows(query, block.queries), rows(key, block.keys), rows(value, block.keys)
        output, _ = attention(module, *states, mask, **options)
        outputs.append(output.flatten(0, 1))
    return take(torch.cat(outputs), packing.order)[None], None


def _additive_mask(block: Block, dtype: torch.dtype) -> Tensor:
    visible = block.visible
    if visible is None:
        width = block.keys.shape[1]
        visible = block.keys.new_ones(1, 1, width, width, dtype=torch.bool).tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
