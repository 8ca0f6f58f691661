"""LoRA adapters in a transformers model, and the plain model's weights that they amount to."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from rlfuse.config import ALL_LINEAR, ModelSection
from rlfuse.rollout import merged

_ADAPTER = "default"
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")

Gather = Callable[[Tensor], Tensor]  # makes a shard whole


def add_adapters(lm: Any, config: ModelSection) -> None:
    """Freeze `lm`, and add adapters that change nothing yet."""
    from transformers.pytorch_utils import Conv1D

    try:
        import peft
    except ImportError as error:
        raise ValueError("model.lora_rank needs peft: pip install 'rlfuse[train]'") from error
    targets = _targets(lm, config.lora_targets)
    options = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=targets,
        fan_in_fan_out=isinstance(lm.get_submodule(targets[0]), Conv1D),
    )
    peft.inject_adapter_in_model(options, lm, adapter_name=_ADAPTER).eval()


def _targets(lm: Any, wanted: list[str]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    head = lm.get_output_embeddings()
    linear = [
        name
        for name, module in lm.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and module.weight.requires_grad
    ]
    usual = [name for name in linear if _takes_adapter(lm, name)]
    targets: dict[str, None] = {}
    for end in wanted:
        found = [name for name in linear if f".{name}".endswith(f".{end}")]
        found = usual if end == ALL_LINEAR else found
        if not found:
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise ValueError(
                f"model.lora_targets: {end!r} is no linear layer below the head; there are {names}"
            )
        targets |= dict.fromkeys(found)
    return list(targets)


def _takes_adapter(lm: Any, name: str) -> bool:
    if lm.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj"):
        return False  # peft refuses it, as the state-space kernels read the weight itself
    # Some routers of experts are linear layers that return their choices too.
    return "Router" not in type(lm.get_submodule(name)).__name__


def _merged_weights(lm: Any, whole: Gather) -> Iterator[tuple[str, Tensor]]:
    """Yield each adapted layer's weight with its adapter added."""
    for name, layer in _adapted(lm).items():
        parts = (
            whole(x.weight)
            for x in (layer.base_layer, layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER])
        )
        weight, a, b = parts
        yield name, merged(weight, a, b, layer.scaling[_ADAPTER], layer.base_layer)


def plain_state(lm: Any, whole: Gather) -> Iterator[tuple[str, Tensor]]:
    """Yield the state of the model with any adapters merged. Tied weights come once."""
    yield from _merged_weights(lm, whole)
    adapted, once = _adapted(lm), dict([*lm.named_parameters(), *lm.named_buffers()])
    for name in lm.state_dict():
        plain = name.replace(".base_layer.", ".")
        if name in once and plain not in adapted and ".lora_" not in name:
            yield plain, once[name]


def _adapted(lm: Any) -> dict[str, Any]:
    return {f"{name}.weight": x for name, x in lm.named_modules() if hasattr(x, "lora_A")}
