"""The `model` keys."""

from dataclasses import dataclass

from rlfuse._keys import GIVEN, key


@dataclass
class ModelConfig:
    path: str = key(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "hub name or folder of a causal model with a transformers `Cache`",
        GIVEN,
    )
