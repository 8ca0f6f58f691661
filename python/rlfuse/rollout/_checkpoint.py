"""Load a transformers checkpoint the same way for samplers and learners.

transformers takes seconds to import, and users' environment files import this package.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlfuse.config import FLASH, ModelSection


def locate_model(name: str) -> str:
    """Return a hub name as it is, and a folder as a path that holds in any working directory."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"model.path: {name} isn't a folder")
    return name


def load_model(path: str, device: str, *, dtype: str = "float32") -> Any:
    """Return the model with dropout off, or the learner would score another policy than sampled."""
    from transformers import AutoModelForCausalLM

    with _naming(path):
        # Kernels from the hub depend on the device, so samplers and learners could differ in them.
        model: Any = AutoModelForCausalLM.from_pretrained(
            path, dtype=getattr(torch, dtype), use_kernels=False
        )
    return model.to(device).eval()


def choose_attention(model: Any, config: ModelSection, device: str) -> None:
    """Apply `model.attention` to a model that will compute on `device`."""
    from transformers.utils import is_flash_attn_2_available

    name, on_gpu = config.attention, torch.device(device).type == "cuda"
    if name == "auto":
        suits = on_gpu and config.dtype != "float32" and model._supports_flash_attn
        if not (suits and is_flash_attn_2_available()):
            return
        name = FLASH
    if name == FLASH and not on_gpu:
        raise ValueError(f"model.attention={FLASH} needs a GPU")
    try:
        model.set_attn_implementation(name)
    except (ImportError, ValueError) as error:
        raise ValueError(f"model.attention can't be {name}: {error}") from error
    if model.config._attn_implementation != name:
        raise ValueError(f"model.attention: {type(model).__name__} can't switch to {name}")


def load_tokenizer(path: str) -> Any:
    from transformers import AutoTokenizer

    with _naming(path):
        return AutoTokenizer.from_pretrained(path)


def context_length(path: str) -> int | None:
    """Return the most tokens that the model takes, where it has a limit."""
    from transformers import AutoConfig

    with _naming(path):
        config = AutoConfig.from_pretrained(path).get_text_config()
    return getattr(config, "max_position_embeddings", None)


def end_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Return every id that ends an answer. Chat models often list two, in only one of the files."""
    ids: set[int] = set()
    for holder in (model.generation_config, model.config.get_text_config(), tokenizer):
        value = getattr(holder, "eos_token_id", None)
        ids.update([value] if isinstance(value, int) else value or ())
    return frozenset(ids)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"model.path: can't load {path}: {error}") from error
