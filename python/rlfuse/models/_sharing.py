"""Whether a model gives the same numbers on a tree of tokens as on its rows."""

import re
import warnings
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from rlfuse.models._layers import causal_lm, layers

# Families in which tokens meet only in causal attention and positions come only from
# `position_ids`, by the layers whose mask has the config's `sliding_window`. A config's keys can't
# tell: Llama ignores that one, and Mistral ignores `layer_types`. The tests compare each family's
# shared gradients with its own.
_NO_LAYER_SLIDES = (
    "apertus",
    "arcee",
    "cohere",
    "deepseek_v2",
    "deepseek_v3",
    "ernie4_5",
    "ernie4_5_moe",
    "gemma",
    "glm",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt2",
    "gpt_neox",
    "granite",
    "granitemoe",
    "llama",
    "minimax_m2",
    "olmo",
    "olmo2",
    "olmoe",
    "phi",
    "seed_oss",
)
_EVERY_LAYER_SLIDES = ("ministral3", "mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2")
_LAYER_TYPES_SLIDE = (
    "cohere2",
    "exaone4",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt_oss",
    "ministral",
    "olmo3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "smollm3",
)
FAMILIES = (*_NO_LAYER_SLIDES, *_EVERY_LAYER_SLIDES, *_LAYER_TYPES_SLIDE)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

_reported: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def mask_window(config: Any, attention: Any) -> int | None:
    """Return how many tokens a query of this attention module sees, itself included."""
    slides = config.model_type in _EVERY_LAYER_SLIDES or (
        config.model_type in _LAYER_TYPES_SLIDE
        and config.layer_types[attention.layer_idx] == "sliding_attention"
    )
    return config.sliding_window if slides else None


def is_flash(implementation: str) -> bool:
    """Flash attention 2 or 3, from its own package or as a kernel from the hub."""
    hub = r"kernels-community/(vllm-)?flash-attn[23](@.*)?"
    return re.fullmatch(rf"flash_attention_[23]|{hub}", implementation) is not None


def attention_layers(lm: Any) -> list[nn.Module]:
    """Return the modules that call transformers' attention interface, or stand in for one."""
    names = ("self_attn", "attn", "attention")
    found = (layer._modules.get(name) for layer in layers(_text_model(lm)) for name in names)
    # torch's checkpoint wrapper and torch.compile keep what they wrap under these names.
    return [
        getattr(module, "_checkpoint_wrapped_module", getattr(module, "_orig_mod", module))
        for module in found
        if module is not None
    ]


def _text_model(lm: Any) -> Any:
    return getattr(lm.base_model, "language_model", lm.base_model)


def can_share(model: nn.Module) -> bool:
    """Return whether sharing is exact. If not, say why, once per model and reason."""
    lm = causal_lm(model)
    reason = sharing_obstacle(model, lm)
    if reason is not None and reason not in _reported.setdefault(lm, set()):
        _reported[lm].add(reason)
        warnings.warn(f"prompts run unshared, once per row, because {reason}", stacklevel=5)
    return reason is None


def sharing_obstacle(model: nn.Module, lm: Any) -> str | None:
    """Return why `model`, which is or wraps `lm`, has to run its rows unshared."""
    from transformers.modeling_flash_attention_utils import flash_attn_supports_top_left_mask

    config = lm.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if kinds:
        return f"{type(lm).__name__} has {' and '.join(sorted(kinds))} layers"
    if not (lm.config.model_type in FAMILIES and config.model_type in FAMILIES):
        return f"sharing isn't known to be exact for {type(lm).__name__}"
    attentions = attention_layers(lm)
    for module in (lm.base_model, _text_model(lm), *layers(_text_model(lm)), *attentions):
        if not type(module).forward.__module__.startswith("transformers."):
            return f"sharing isn't known to be exact for the forward of {type(module).__name__}"
    for module in attentions:
        # With a device_map, accelerate wraps every module's forward.
        if "forward" in vars(module) and "_hf_hook" not in vars(module):
            return f"the forward of a {type(module).__name__} has been replaced"
    implementation = str(config._attn_implementation)
    if implementation not in ("sdpa", "eager"):
        if not is_flash(implementation):
            return f"the attention is {implementation}, not sdpa, eager or flash attention"
        if flash_attn_supports_top_left_mask():
            return "this device's flash attention aligns its causal mask with the first key"
    if implementation == "eager" and getattr(config, "reorder_and_upcast_attn", False):
        return "reorder_and_upcast_attn is on"
    if getattr(config, "output_router_logits", False):
        return "output_router_logits is on, and the router's auxiliary loss counts every row"
    for module in model.modules():
        if not all(map(_is_plain_lora, _adapters(module))):
            return "the model has an adapter other than plain LoRA"
        if module.training and _is_random(module):
            return "dropout is on (model.eval() turns it off)"
    return None


def _adapters(module: nn.Module) -> Iterable[Any]:
    # PEFT keeps the configs of prompt-learning adapters under the second name.
    attributes = vars(module)
    return (attributes.get("peft_config") or attributes.get("_peft_config") or {}).values()


def _is_plain_lora(adapter: Any) -> bool:
    return adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None)


def _is_random(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any(
        type(rate) in (float, int) and rate > 0 and re.search("dropout|jitter|noise", name)
        for name, rate in vars(module).items()
    )
