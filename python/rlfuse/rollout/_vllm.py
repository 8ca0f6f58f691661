"""Sample with vLLM: the engine, what runs in its workers, and the weights' way to them.

Importing this module doesn't import vLLM.
"""

import logging
import math
import os
import socket
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlfuse.config import ModelSection, RolloutSection
from rlfuse.rollout._checkpoint import (
    context_length,
    end_token_ids,
    load_skeleton,
    load_tokenizer,
    short_rope_length,
)
from rlfuse.rollout._reader import stored_name, tied_names
from rlfuse.rollout._records import Completion, Prompt, Sampling, Support
from rlfuse.rollout._sampler import kept_probs
from rlfuse.rollout._weights import Adapters, parameters_of

_ROUNDING = 0.15  # of a log-prob from bf16 logits near 30
_RECORDER = "rlfuse.rollout._vllm_support:SupportRecorder"


class VllmSampler:
    def __init__(
        self, model: ModelSection, config: RolloutSection, device: str, adapters: Adapters | None
    ) -> None:
        self._adapters, self._dtype = adapters, getattr(torch, model.dtype)
        self.tokenizer = load_tokenizer(model.path)
        skeleton = load_skeleton(model.path)
        self.end_ids = end_token_ids(skeleton, self.tokenizer)
        self._context_length = context_length(model.path) or math.inf
        self._has_children = config.tensor_parallel_size > 1
        self._asleep: set[str] = set()  # vLLM's tags for its memory
        with isolated():
            self._llm = _start(model, config, device)
        try:
            self._format = CheckpointFormat(skeleton, self._llm.collective_rpc("rlfuse_prepare")[0])
            self._check_reloading()
        except BaseException:
            self.close()
            raise

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        if not prompts:
            return []
        self._check_room(max(len(prompt.tokens) for prompt in prompts) + sampling.max_new_tokens)
        self._wake("weights", "kv_cache")
        if sampling.temperature == 0:
            sampling = replace(sampling, with_support=False)
        self._llm.collective_rpc("rlfuse_set_sampling", args=(sampling,))
        # A request per answer: vLLM's own `n` refuses greedy sampling. They share cached prefixes.
        inputs: list[dict[str, list[int]]] = []
        parameters: list[Any] = []
        for prompt in prompts:
            for seed in np.random.default_rng(prompt.seed).integers(2**63, size=prompt.count):
                inputs.append({"prompt_token_ids": list(prompt.tokens)})
                parameters.append(self._parameters(sampling, int(seed), len(parameters)))
        outputs = self._llm.generate(inputs, parameters, use_tqdm=False)
        if not any(self._llm.collective_rpc("rlfuse_used_temperature")):
            raise ValueError("rollout.engine: this vLLM samples without calling compute_logits")
        completions = [completion(output.outputs[0]) for output in outputs]
        if sampling.with_support:
            self._add_support(completions, [len(one["prompt_token_ids"]) for one in inputs])
        in_order = iter(completions)
        return [[next(in_order) for _ in range(prompt.count)] for prompt in prompts]

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._wake("weights")  # the cache's room serves the update's buffers first
        self._llm.collective_rpc("rlfuse_begin_load")
        # A block at a time, as a checkpoint may hold its attention or its MLP as one tensor.
        parameters = parameters_of(weights, self._adapters)
        for _, block in groupby(parameters, lambda named: named[0].rsplit(".", 2)[0]):
            new = {name: tensor.to(self._dtype).cpu() for name, tensor in block}
            tensors = self._format.convert(new, weights)
            with in_shared_memory(tensors) if self._has_children else nullcontext(tensors) as given:
                self._llm.collective_rpc("rlfuse_load", args=(given,))
        self._llm.collective_rpc("rlfuse_finish_load")
        self._wake("kv_cache")
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept prefixes that it cached with the old weights")

    def sleep(self) -> None:
        if not self._asleep:
            self._llm.sleep(level=1)  # the weights wait in host memory
            self._asleep = {"weights", "kv_cache"}

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _add_support(self, completions: Sequence[Completion], starts: Sequence[int]) -> None:
        pairs = zip(completions, starts, strict=True)
        answers = [range(start, start + len(one.tokens)) for one, start in pairs]
        supports = self._llm.collective_rpc("rlfuse_take_support", args=(answers,))[0]
        for one, support in zip(completions, supports, strict=True):
            one.support = support

    def _wake(self, *tags: str) -> None:
        if sleeping := [tag for tag in tags if tag in self._asleep]:
            self._llm.wake_up(sleeping)
            self._asleep.difference_update(sleeping)

    def _check_reloading(self) -> None:
        """vLLM rearranges weights for its kernels, and a reload that gets that wrong is silent."""

        def likeliest() -> list[float]:
            prompts = [Prompt(range(first, first + 4), 1, seed=0) for first in range(0, 32, 4)]
            groups = self.sample(prompts, Sampling(max_new_tokens=1, temperature=0))
            return [group[0].logprobs[0] for group in groups]

        before = likeliest()
        self.load_weights({})
        if not np.allclose(likeliest(), before, rtol=0, atol=_ROUNDING, equal_nan=True):
            raise ValueError(
                "rollout.engine: this vLLM can't update this model's weights, as loading the same "
                "ones again changed its log-probs"
            )

    def _check_room(self, tokens: int) -> None:
        """vLLM lowers its length limit to what its cache holds, and would cut answers there."""
        limit = self._llm.model_config.max_model_len
        if limit < min(tokens, self._context_length):
            raise ValueError(
                f"a prompt and its answer may take {tokens:,} tokens, but vLLM has room for "
                f"{limit:,}: raise rollout.gpu_memory_utilization or rollout.tensor_parallel_size"
            )

    def _parameters(self, sampling: Sampling, seed: int, number: int) -> Any:
        from vllm import SamplingParams

        narrowing: dict[str, Any] = {"top_k": sampling.top_k, "top_p": sampling.top_p}
        if sampling.with_support:  # the workers apply both, and record what is left by this number
            narrowing = {"extra_args": {"answer": number}}
        return SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=1.0 if sampling.temperature else 0.0,  # the workers have applied it
            **narrowing,
            seed=seed,
            logprobs=0,  # of the chosen token alone
            ignore_eos=True,  # as vLLM's own list of end ids may differ from ours
            stop_token_ids=sorted(self.end_ids),
            stop=list(sampling.stop),
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
        )


def completion(output: Any) -> Completion:
    """Read one of vLLM's `CompletionOutput`s."""
    tokens = list(output.token_ids)
    logprobs = [math.nan] * len(tokens)
    for position, (token, given) in enumerate(zip(tokens, output.logprobs or (), strict=False)):
        if given and token in given and math.isfinite(given[token].logprob):
            logprobs[position] = given[token].logprob
    return Completion(tokens, logprobs, truncated=output.finish_reason != "stop")


def _start(model: ModelSection, config: RolloutSection, device: str) -> Any:
    from vllm import LLM
    from vllm.platforms import current_platform

    if current_platform.device_type != torch.device(device).type:
        built_for = current_platform.device_type or "no device that it finds here"
        raise ValueError(f"rollout.engine: the worker is on {device}, but vLLM is for {built_for}")
    on_gpu = device != "cpu"
    # vLLM uses LongRoPE's long factors throughout if its length limit is beyond the short ones'.
    limit = short_rope_length(model.path) if model.long_rope is False else None
    return LLM(
        model.path,
        dtype=model.dtype,
        tensor_parallel_size=config.tensor_parallel_size,
        distributed_executor_backend="mp" if config.tensor_parallel_size > 1 else "uni",
        gpu_memory_utilization=config.gpu_memory_utilization,
        max_num_seqs=config.batch_size,
        max_model_len=limit or -1,  # -1 is the model's own, or as much as the cache holds
        enable_sleep_mode=on_gpu and config.placement != "separate",
        enforce_eager=not on_gpu,  # compiling for a CPU takes minutes
        generation_config="vllm",  # not the checkpoint's top-k and penalties
        logprobs_mode="raw_logprobs",
        logits_processors=[_RECORDER] if config.replay_support else None,
        enable_batch_sharded_sampling=False,  # it would go around `compute_logits`
        worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        use_tqdm_on_load=False,
    )


@contextmanager
def isolated() -> Iterator[None]:
    """vLLM started within talks over loopback only, reports nothing and can't see our kernels."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(
        VLLM_HOST_IP="127.0.0.1",  # else it asks for its route to a public DNS server
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        VLLM_NO_USAGE_STATS="1",
        # In this process the engine ends when it does, and takes weights without a copy.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",  # a Ray actor has threads
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    sys.path[:] = [entry for entry in sys.path if not _is_our_checkout(entry)]
    if inherited := os.environ.get("PYTHONPATH"):
        kept = [entry for entry in inherited.split(os.pathsep) if not _is_our_checkout(entry)]
        os.environ["PYTHONPATH"] = os.pathsep.join(kept)

    # This keeps the working directory off the path of vLLM's children. Users' scripts may need it.
    was_set = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["PYTHONSAFEPATH"]


def _is_our_checkout(entry: str) -> bool:
    """vLLM imports any top-level `triton_kernels` in place of its own."""
    return Path(entry, "triton_kernels").is_dir() and Path(entry, "python", "rlfuse").is_dir()


class CheckpointFormat:
    """transformers renames parameters and fuses experts as it loads. This undoes that."""

    def __init__(self, model: Any, stored: Collection[str]) -> None:
        """`stored` has the names in the model's checkpoint."""
        self._model = model
        self._stored = frozenset(stored)
        self._embedding, self._head = tied_names(model)
        self.convert(dict(model.named_parameters()))  # so that a mismatch shows before training

    def convert(
        self, parameters: Mapping[str, Tensor], updated: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """`updated` names all of an update's parameters, if these are only some."""
        parameters = dict(parameters)
        tensors = {}
        # A checkpoint may hold a tied head as well, and that copy must not outlive an update.
        if self._head in parameters:
            tensors = self._renamed({self._head: parameters.pop(self._head)})
        elif self._embedding in parameters and not any(name == self._head for name in updated):
            tensors = self._renamed({self._head: parameters[self._embedding]})
        tensors = {name: tensor for name, tensor in tensors.items() if name in self._stored}
        tensors |= self._renamed(parameters)
        if unknown := sorted(tensors.keys() - self._stored):
            raise ValueError(
                f"model.path: vLLM couldn't be given new weights, as the checkpoint lacks "
                f"{', '.join(unknown[:3])}; load it with transformers and save it again"
            )
        return tensors

    def _renamed(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        reverted = revert_weight_conversion(self._model, parameters).items()
        return {stored_name(self._model, name, self._stored): x for name, x in reverted}


@contextmanager
def in_shared_memory(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Give the path of a file that other processes can map, and that a kill can't leave behind."""
    with open(os.memfd_create("rlfuse-weights"), "wb") as file:
        torch.save(dict(tensors), file)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


class WorkerExtension:
    """Runs in each of vLLM's workers, one to a GPU.

    vLLM makes it a base of its worker class, so the names must not clash with its own.
    """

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

    def rlfuse_begin_load(self: Any) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

        self._rlfuse_unchanged = dict(self._rlfuse_checkpoint)
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    def rlfuse_load(self: Any, tensors: Mapping[str, Tensor] | str) -> None:
        """Take some new tensors, or the path of a file of them."""
        from vllm.config import set_current_vllm_config

        new = (
            torch.load(tensors, mmap=True, weights_only=True)
            if isinstance(tensors, str)
            else tensors
        )
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(iter(new.items()))
        for name in new:
            del self._rlfuse_unchanged[name]

    def rlfuse_finish_load(self: Any) -> None:
        """Take the rest from the checkpoint.

        vLLM rebuilds a layer from what it is given. Had it new q and v projections alone, the k
        projection that it fuses with them would be uninitialised memory.
        """
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        self.rlfuse_load(dict(self._rlfuse_unchanged))
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.get_model(), self.model_config)
            if self.device.type == "cpu":
                _repack(self.get_model())

    def rlfuse_set_sampling(self: Any, sampling: Sampling) -> None:
        self._rlfuse_logits.sampling = sampling
        self._rlfuse_logits.used = False

    def rlfuse_used_temperature(self: Any) -> bool:
        return bool(self._rlfuse_logits.used)

    def rlfuse_take_support(self: Any, answers: Sequence[range]) -> list[Support]:
        """`answers` are the positions of each one's tokens. The first worker has their sets."""
        from rlfuse.rollout._vllm_support import SupportRecorder

        return SupportRecorder.take(answers) if self.rank == 0 else []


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
