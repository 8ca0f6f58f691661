"""The vLLM sampler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlfuse.config import ModelSection, RolloutSection
from rlfuse.rollout._checkpoint import context_length, end_token_ids, load_tokenizer
from rlfuse.rollout._records import Completion, Prompt, Sampling
from rlfuse.rollout._sampler import answer_text, as_tensors
from rlfuse.rollout._vllm._isolation import isolated
from rlfuse.rollout._vllm._weights import CheckpointFormat, in_shared_memory, load_skeleton
from rlfuse.rollout._vllm._worker import Extension

_ROUNDING = 0.15  # of a log-prob from bf16 logits near 30
_RECORDER = "rlfuse.rollout._vllm._support:Recorder"


class VllmSampler:
    def __init__(self, model: ModelSection, config: RolloutSection, device: str) -> None:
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

    def text(self, completion: Completion) -> str:
        return answer_text(completion, self.tokenizer, self.end_ids)

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        tensors = self._format.convert(as_tensors(weights))
        self._wake("weights")  # the cache's room serves the update's buffers first
        if self._has_children:
            with in_shared_memory(tensors) as path:
                self._llm.collective_rpc("rlfuse_load", args=(path,))
        else:
            self._llm.collective_rpc("rlfuse_load", args=(tensors,))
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
    return LLM(
        model.path,
        dtype=model.dtype,
        tensor_parallel_size=config.tensor_parallel_size,
        distributed_executor_backend="mp" if config.tensor_parallel_size > 1 else "uni",
        gpu_memory_utilization=config.gpu_memory_utilization,
        max_num_seqs=config.batch_size,
        max_model_len=-1,  # the model's own, or as much as the cache holds
        enable_sleep_mode=on_gpu and config.placement != "separate",
        enforce_eager=not on_gpu,  # compiling for a CPU takes minutes
        generation_config="vllm",  # not the checkpoint's top-k and penalties
        logprobs_mode="raw_logprobs",
        logits_processors=[_RECORDER] if config.replay_support else None,
        enable_batch_sharded_sampling=False,  # it would go around `compute_logits`
        worker_extension_cls=f"{Extension.__module__}.{Extension.__name__}",
        use_tqdm_on_load=False,
    )
