"""Load a transformers checkpoint the same way for samplers and learners."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def locate_model(name: str) -> str:
    """Return a hub name as it is, and a folder as a path that holds in any working directory."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"model.path: {name} isn't a folder")
    return name


def load_model(path: str, device: str) -> Any:
    """Return the model in fp32 with dropout off.

    A step at a small learning rate rounds away in bf16, and with dropout the learner would score
    another policy than the one that sampled.
    """
    with _naming(path):
        model: Any = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    return model.to(device).eval()


def load_tokenizer(path: str) -> Any:
    with _naming(path):
        return AutoTokenizer.from_pretrained(path)


def context_length(path: str) -> int | None:
    """Return the most tokens that the model takes, where it has a limit."""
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
