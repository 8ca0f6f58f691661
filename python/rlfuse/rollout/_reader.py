"""A transformers checkpoint's tensors, read some rows at a time, under the model's own names."""

import copy
import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from rlfuse.rollout._checkpoint import load_model, load_skeleton, model_class, prepared


class CheckpointReader:
    """Gives the values that `load_model` would.

    What isn't a plain tensor in safetensors files comes from the whole model, loaded once: a
    quantised or pickled checkpoint's weights, and those that a checkpoint lacks.
    """

    def __init__(self, path: str, dtype: str = "float32") -> None:
        self._path, self._dtype = path, dtype
        self.skeleton = load_skeleton(path, dtype)
        config = self.skeleton.config
        is_plain = not {"quantization_config", "transformers_weights"} & vars(config).keys()
        self._files = _files_by_tensor(path) if is_plain else {}
        embedding, head = tied_names(self.skeleton)
        # transformers ties a head that is stored too if it is equal, which a skeleton can't show.
        apart = head and self.skeleton.get_parameter(head) is not self._meta(embedding)
        if apart and torch.equal(self.read(embedding), self.read(head)):
            self.skeleton.get_output_embeddings().weight = self.skeleton.get_parameter(embedding)

    def blank_model(self, *, long_rope: bool) -> Any:
        """Return the model with its buffers. Its parameters take no memory until they are set."""
        from accelerate import init_empty_weights

        model, dtype = copy.deepcopy(self.skeleton), getattr(torch, self._dtype)
        with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
            built = model_class(self._path).from_config(copy.deepcopy(model.config), dtype=dtype)
        saved = model.state_dict()
        for name, _ in list(model.named_buffers(remove_duplicate=False)):
            module, _, attribute = name.rpartition(".")
            value = self.read(name).clone() if name in saved else built.get_buffer(name)
            setattr(model.get_submodule(module), attribute, value)
        for parameter in model.parameters():
            blank = torch.empty_like(parameter, device="cpu")
            torch.utils.swap_tensors(parameter, nn.Parameter(blank, parameter.requires_grad))
        return prepared(model, long_rope)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        from transformers.core_model_loading import revert_weight_conversion

        meta = self._meta(name)
        parts = revert_weight_conversion(self.skeleton, {name: meta})
        stored = [stored_name(self.skeleton, part, self._files) for part in parts]
        is_stored = all(part in self._files for part in stored)
        if is_stored and [id(part) for part in parts.values()] == [id(meta)]:
            return self._stored(stored[0], rows if meta.dim() else ...).to(meta.dtype)
        whole = self._converted(name, stored) if is_stored else meta
        if whole.is_meta:
            whole = self._whole[name]
        return whole[rows] if whole.dim() else whole

    def _meta(self, name: str) -> Tensor:
        module, _, attribute = name.rpartition(".")
        tensor: Tensor = getattr(self.skeleton.get_submodule(module), attribute)
        return tensor

    def _stored(self, name: str, rows: Any) -> Tensor:
        from safetensors import safe_open

        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)[rows]  # a view of the mapped file
        return tensor

    def _converted(self, name: str, stored: list[str]) -> Tensor:
        """Have transformers make one whole tensor of its parts, such as a layer's experts."""
        from transformers.modeling_utils import LoadStateDictConfig

        state = {part: self._stored(part, ...) for part in stored}
        options = LoadStateDictConfig(
            dtype=getattr(torch, self._dtype), weight_mapping=self.skeleton._weight_conversions
        )
        self._scratch._load_pretrained_model(self._scratch, state, None, options)
        whole: Tensor = self._scratch.state_dict()[name]
        self._scratch.to("meta")
        return whole

    @cached_property
    def _scratch(self) -> Any:
        return copy.deepcopy(self.skeleton)

    @cached_property
    def _whole(self) -> dict[str, Tensor]:
        return dict(load_model(self._path, "cpu", dtype=self._dtype).state_dict())


def _files_by_tensor(path: str) -> dict[str, str]:
    from safetensors import safe_open
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

    with (
        suppress(OSError),
        safe_open(only := str(cached_file(path, SAFE_WEIGHTS_NAME)), "pt") as file,
    ):
        return dict.fromkeys(file.keys(), only)
    with suppress(OSError), open(str(cached_file(path, SAFE_WEIGHTS_INDEX_NAME)), "rb") as index:
        names = json.load(index)["weight_map"]
        files = {name: str(cached_file(path, name)) for name in set(names.values())}
        return {tensor: files[name] for tensor, name in names.items()}
    return {}


def stored_name(model: Any, name: str, stored: Collection[str]) -> str:
    """GPT-2's checkpoints leave out the base model's prefix."""
    bare = name.removeprefix(f"{model.base_model_prefix}.")
    return bare if name not in stored and bare in stored else name


def tied_names(model: Any) -> tuple[str, str]:
    """Return the names of the embedding and the head, or empty ones unless the config ties them."""
    configs = (model.config, model.config.get_text_config())
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return "", ""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]
