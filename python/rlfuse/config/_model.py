"""The `model` keys."""

from dataclasses import dataclass
from importlib.util import find_spec

from rlfuse.config._keys import GIVEN, POSITIVE, Range, at_least, key, one_of

ALL_LINEAR = "all-linear"
FLASH = "flash_attention_2"


@dataclass
class ModelSection:
    path: str = key(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "hub name or folder of a causal model with a transformers `Cache`",
        GIVEN,
    )
    dtype: str = key(
        "float32",
        "what samplers and learners compute in; the trained weights stay in `float32`",
        one_of("float32", "bfloat16"),
    )
    attention: str = key(
        "auto",
        "`auto` is flash-attn for `bfloat16` on a GPU where it is installed, else the model's own",
        one_of("auto", "sdpa", "eager", FLASH),
        free=True,
    )
    lora_rank: int = key(0, "above 0, train LoRA adapters of this rank only", at_least(0))
    lora_alpha: float | None = key(
        None, "adapters are scaled by this over the rank", POSITIVE, shown="twice the rank"
    )
    lora_targets: list[str] = key(
        [ALL_LINEAR],
        "the linear layers to adapt, by the end of their names; never the head",
        Range(
            lambda names: bool(names) and all(name and isinstance(name, str) for name in names),
            "a list of names",
        ),
    )
    gradient_checkpointing: bool = key(
        False,
        "recompute each layer in the backward pass instead of keeping its activations",
        free=True,
    )
    offload: bool = key(
        False,
        "keep the learners' weights, gradients and optimizer in CPU memory, not on the GPU",
        free=True,
    )

    def resolve(self) -> None:
        if not self.lora_rank and self.lora_alpha is not None:
            raise ValueError("lora_alpha needs model.lora_rank above 0")
        if not self.lora_rank and self.lora_targets != [ALL_LINEAR]:
            raise ValueError("lora_targets needs model.lora_rank above 0")
        if self.attention == FLASH and self.dtype == "float32":
            raise ValueError(f"attention={FLASH} needs model.dtype=bfloat16")
        if self.attention == FLASH and find_spec("flash_attn") is None:
            raise ValueError(f"attention={FLASH} needs flash-attn: pip install 'rlfuse[flash]'")
