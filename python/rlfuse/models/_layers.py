"""Find a model's parts under DDP, FSDP2, PEFT and `torch.compile`, and checkpoint its layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def causal_lm(model: nn.Module) -> Any:
    """Return the transformers model inside `model`."""
    if isinstance(model, nn.DataParallel):
        raise TypeError("model can't be a DataParallel: use DistributedDataParallel or FSDP2")
    if isinstance(model, nn.Module):
        for module in model.modules():
            # Asking the type, since wrappers pass attribute look-ups on to what they wrap.
            if hasattr(type(module), "get_output_embeddings"):
                return module
    raise TypeError(f"model must be a transformers causal model, got {type(model).__name__}")


def output_layer(lm: Any) -> nn.Linear:
    """Return the linear layer that makes `lm`'s logits."""
    layer = lm.get_output_embeddings()
    name = type(lm).__name__
    if layer is None or lm.config.is_encoder_decoder:
        raise TypeError(
            f"model must be a causal model with its head (AutoModelForCausalLM), got {name}"
        )
    if _sees_ahead(lm.config):
        raise ValueError(
            f"model must be causal, but this {name} attends to later tokens too (an encoder "
            "family needs is_decoder=True)"
        )
    if hasattr(layer, "modules_to_save"):  # PEFT keeps the original and a trainable copy
        copies = [key for key in layer.active_adapters if key in layer.modules_to_save]
        use_copy = copies and not layer.disable_adapters
        layer = layer.modules_to_save[copies[0]] if use_copy else layer.original_module
    if hasattr(layer, "base_layer"):
        raise ValueError(
            f"{name} has an adapter on its head, which the fused head would leave out. Take "
            "lm_head out of target_modules; to train it, use modules_to_save=['lm_head']."
        )
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        raise ValueError(
            f"the head of {name} must be a plain nn.Linear, got {type(layer).__name__}. Pass the "
            "model's own logits to rlfuse.token_logprobs instead."
        )
    return layer


def _sees_ahead(config: Any) -> bool:
    """AutoModelForCausalLM also loads models that attend both ways, such as BERT."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    return (
        config.model_type in ("cpmant", "xlnet")
        or not getattr(config, "is_causal", True)
        or getattr(config, "use_bidirectional_attention", False) in (True, "all")
    )


def layers(lm: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    named = lm._no_split_modules or ()
    return [
        module
        for module in lm.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in named
    ]


def checkpoint_layers(lm: Any) -> None:
    """Unlike transformers' own checkpointing, this leaves dropout off."""
    found = layers(lm)
    if not found:
        raise ValueError(f"{type(lm).__name__} names no layers for gradient checkpointing")
    for layer in found:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
