"""Load a transformers checkpoint the same way for samplers and learners, and save it whole.

transformers takes seconds to import, and users' environment files import this package.
"""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlfuse.config import FLASH, ModelSection

_FILE_SIZE = "4GB"  # transformers holds a file in memory as it writes it
_PROCESSOR_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def locate_model(name: str) -> str:
    """Return a hub name as it is, and a folder as a path that holds in any working directory."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"model.path: {name} isn't a folder")
    return name


def on_device(config: ModelSection, device: str) -> ModelSection:
    """Return `config` with the dtype that `auto` stands for on `device`."""
    if config.dtype != "auto":
        return config
    on_gpu = torch.device(device).type == "cuda"
    half = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    return replace(config, dtype="bfloat16" if half else "float32")


def load_model(path: str, device: str, *, dtype: str = "float32", long_rope: bool = False) -> Any:
    """Return the model with dropout off, or the learner would score another policy than sampled.

    With `long_rope`, a model with LongRoPE uses its long factors at every length.
    """
    return prepared(_from_pretrained(path, dtype), long_rope).to(device)


def load_skeleton(path: str, dtype: str = "float32") -> Any:
    """Return the model without its values. Unlike one made from a config, it knows its renaming."""
    return _from_pretrained(path, dtype, device_map="meta")


def _from_pretrained(path: str, dtype: str, **options: Any) -> Any:
    loader = model_class(path)
    with _naming(path):
        # Kernels from the hub depend on the device, so samplers and learners could differ in them.
        return loader.from_pretrained(
            path, dtype=getattr(torch, dtype), use_kernels=False, **options
        )


def prepared(model: Any, long_rope: bool) -> Any:
    if long_rope:
        _use_long_rope(model)
    return freeze_encoders(model).eval()


def model_class(path: str) -> Any:
    """Some vision-language families have no class for their language model alone."""
    import transformers as hf

    kind = type(_load_config(path))
    if kind not in hf.MODEL_FOR_CAUSAL_LM_MAPPING and kind in hf.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return hf.AutoModelForMultimodalLM
    return hf.AutoModelForCausalLM


def freeze_encoders(model: Any) -> Any:
    """Text gives a vision or audio encoder no gradient, so training could only decay it."""
    if model.config.get_text_config() is not model.config:
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
    return model


def _use_long_rope(model: Any) -> None:
    """transformers lets a pass's longest row pick the factors, for all rows and not for the cache.

    Each rotary module is made again from a copy of its config, so the saved one stays as it was.
    """
    for name, module in list(model.named_modules()):
        if hasattr(module, "inv_freq") and _long_ropes(getattr(module, "config", None)):
            config = copy.deepcopy(module.config)
            for rope in _long_ropes(config):
                rope["short_factor"] = rope["long_factor"]
                if "long_mscale" in rope:
                    rope["short_mscale"] = rope["long_mscale"]
            model.set_submodule(name, type(module)(config))


def short_rope_length(path: str) -> int | None:
    """Return the length beyond which a model with LongRoPE changes its factors, if it can."""
    config = _load_config(path).get_text_config()
    lengths = [rope["original_max_position_embeddings"] for rope in _long_ropes(config)]
    return min((one for one in lengths if one < config.max_position_embeddings), default=None)


def _long_ropes(config: Any) -> list[dict[str, Any]]:
    """A config has one set of rotary parameters, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    sets = (one for one in (rope, *rope.values()) if isinstance(one, dict))
    return [one for one in sets if one.get("rope_type") == "longrope"]


def save_model(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """Save `state` as the model's, along with all of its checkpoint that was left out of it."""
    from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoModelForMultimodalLM
    from transformers.utils import cached_file

    generation, path = model.generation_config, model.name_or_path
    try:
        generation.validate(strict=True)
    except ValueError:
        # transformers loads sampling settings without do_sample, but refuses to save them.
        generation.do_sample = True
    is_whole = model.config.architectures == [type(model).__name__]  # and `path` may be gone
    kind = type(model.config if is_whole else _load_config(path))
    if kind is not type(model.config) and kind in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        whole = AutoModelForMultimodalLM.from_pretrained(path, dtype=model.dtype, use_kernels=False)
        state = _with_language_model(whole, model, state)
        model, whole.generation_config = whole, generation
    model.save_pretrained(folder, state_dict=state, max_shard_size=_FILE_SIZE)
    if kind in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        for name in _PROCESSOR_FILES:  # loading a processor would need torchvision
            with suppress(OSError):
                shutil.copyfile(str(cached_file(path, name)), folder / name)


def _with_language_model(whole: Any, text: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `whole`'s state, with that of its language model, which was loaded alone as `text`."""
    names = {module: name for model in (whole, text) for name, module in model.named_modules()}
    result = dict([*whole.named_parameters(), *whole.named_buffers()])  # tied weights once
    result = {name: result[name] for name in whole.state_dict() if name in result}
    for part in ("get_decoder", "get_output_embeddings"):
        ours, theirs = (names[getattr(model, part)()] + "." for model in (text, whole))
        for name in state:
            if name.startswith(ours):
                result[theirs + name.removeprefix(ours)] = state[name]
    return result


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
    return getattr(_load_config(path).get_text_config(), "max_position_embeddings", None)


def vocabulary_size(path: str) -> int:
    """Return the rows of the model's head, which may be more than its tokenizer has tokens."""
    return int(_load_config(path).get_text_config().vocab_size)


def _load_config(path: str) -> Any:
    from transformers import AutoConfig

    with _naming(path):
        return AutoConfig.from_pretrained(path)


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
