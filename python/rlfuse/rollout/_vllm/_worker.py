"""What runs in each of vLLM's workers, one to a GPU."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlfuse.rollout._records import Sampling, Support
from rlfuse.rollout._sampler import kept_probs


class Extension:
    """vLLM makes this a base of its worker class, so the names must not clash with its own."""

    def rlfuse_prepare(self: Any) -> list[str]:
        """Return the names of the checkpoint's tensors."""
        from vllm.model_executor.model_loader import get_model_loader

        # At each update it would warn of tied heads and rotary tables, which no checkpoint holds.
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel("ERROR")
        model = self.get_model()
        self._rlfuse_logits = model.compute_logits = _TemperedLogits(model.compute_logits)
        # These are views of mapped files, so only what an update leaves out is ever read again.
        loader = get_model_loader(self.load_config)
        self._rlfuse_checkpoint = dict(loader.get_all_weights(self.model_config, model))
        return list(self._rlfuse_checkpoint)

    def rlfuse_load(self: Any, tensors: Mapping[str, Tensor] | str) -> None:
        """Take new tensors, or the path of a file of them, and the rest from the checkpoint.

        vLLM rebuilds a layer from what it is given. Had it new q and v projections alone, the k
        projection that it fuses with them would be uninitialised memory.
        """
        from vllm.config import set_current_vllm_config

        if isinstance(tensors, str):
            tensors = torch.load(tensors, mmap=True, weights_only=True)
        with set_current_vllm_config(self.vllm_config):
            self.reload_weights(weights_iterator=iter((self._rlfuse_checkpoint | tensors).items()))
            if self.device.type == "cpu":
                _repack(self.get_model())

    def rlfuse_set_sampling(self: Any, sampling: Sampling) -> None:
        self._rlfuse_logits.sampling = sampling
        self._rlfuse_logits.used = False

    def rlfuse_used_temperature(self: Any) -> bool:
        return bool(self._rlfuse_logits.used)

    def rlfuse_take_support(self: Any, answers: Sequence[range]) -> list[Support]:
        """`answers` are the positions of each one's tokens. The first worker has their sets."""
        from rlfuse.rollout._vllm._support import Recorder

        return Recorder.take(answers) if self.rank == 0 else []


def _repack(model: Any) -> None:
    """vLLM packs weights for its CPU kernels, but a reload misses tied heads and experts."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


class _TemperedLogits:
    """Apply the temperature as part of the model.

    vLLM reports log-probs from before the temperature, or from after top-p has renormalised them.
    The loss needs those in between, which this makes the "raw" ones. Where it replays the support,
    it needs those after top-k and top-p, so they are applied here too.
    """

    def __init__(self, compute_logits: Any) -> None:
        self._compute_logits = compute_logits
        self.sampling = Sampling(max_new_tokens=1)
        self.used = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | None:
        logits: Tensor | None = self._compute_logits(*args, **kwargs)
        self.used = True
        sampling = self.sampling
        if logits is None or sampling.temperature == 0:
            return logits
        if sampling.temperature != 1:
            logits = logits.float() / sampling.temperature
        if sampling.with_support:
            logits = logits.masked_fill(kept_probs(logits.float(), sampling) == 0, -math.inf)
        return logits
