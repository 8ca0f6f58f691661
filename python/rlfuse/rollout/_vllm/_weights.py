"""Turn a learner's parameters into the tensors of the checkpoint that vLLM loaded."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion


def load_skeleton(path: str) -> Any:
    """Return the model without its values. Unlike one made from a config, it knows its renaming."""
    return AutoModelForCausalLM.from_pretrained(path, device_map="meta", use_kernels=False)


class CheckpointFormat:
    """transformers renames parameters and fuses experts as it loads. This undoes that."""

    def __init__(self, model: Any, stored: Collection[str]) -> None:
        """`stored` has the names in the model's checkpoint."""
        self._model = model
        self._stored = frozenset(stored)
        self._embedding, self._head = _tied_names(model)
        self.convert(dict(model.named_parameters()))  # so that a mismatch shows before training

    def convert(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parameters = dict(parameters)
        tensors = {}
        if self._head and self._embedding in parameters:
            # A checkpoint may hold a tied head as well, and that copy must not outlive an update.
            head = parameters.pop(self._head, parameters[self._embedding])
            tensors = self._renamed({self._head: head})
        tensors = {name: tensor for name, tensor in tensors.items() if name in self._stored}
        tensors |= self._renamed(parameters)
        if unknown := sorted(tensors.keys() - self._stored):
            raise ValueError(
                f"model.path: vLLM couldn't be given new weights, as the checkpoint lacks "
                f"{', '.join(unknown[:3])}; load it with transformers and save it again"
            )
        return tensors

    def _renamed(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = f"{self._model.base_model_prefix}."  # which GPT-2's checkpoints leave out
        renamed = {}
        for name, tensor in revert_weight_conversion(self._model, parameters).items():
            bare = name.removeprefix(prefix)
            renamed[bare if name not in self._stored and bare in self._stored else name] = tensor
        return renamed


def _tied_names(model: Any) -> tuple[str, str]:
    """Return the names of the embedding and the head, or empty ones unless the config ties them."""
    configs = (model.config, model.config.get_text_config())
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return "", ""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


@contextmanager
def in_shared_memory(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Give the path of a file that other processes can map, and that a kill can't leave behind."""
    with open(os.memfd_create("rlfuse-weights"), "wb") as file:
        torch.save(dict(tensors), file)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
