"""A transformers model's repeated layers, and recomputing them in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlfuse.models._sharing import attending


def layers(lm: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    named = lm._no_split_modules or ()
    return [
        module
        for module in lm.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in named
    ]


def checkpoint_layers(lm: Any) -> None:
    """Unlike transformers' own checkpointing, this leaves dropout off and prompts shared."""
    found = layers(lm)
    if not found:
        raise ValueError(f"{type(lm).__name__} names no layers for gradient checkpointing")
    for layer in found:
        layer.forward = partial(_checkpointed, lm.config, layer.forward)


def _checkpointed(config: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # By the time of the replay, the model has its own attention back.
    contexts = nullcontext(), attending(config, config._attn_implementation)
    return checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts
    )
