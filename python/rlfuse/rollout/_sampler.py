"""Sample from a transformers model, computing each prompt once for all of its answers.

This is a loop of its own, not `generate`, which repeats the prompt per answer and blends in the
checkpoint's top-k, penalties and other defaults.
"""

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlfuse.ops import token_logprobs
from rlfuse.rollout._checkpoint import end_token_ids
from rlfuse.rollout._records import Completion, Prompt, Sampling, Support

_SHARED_TOKENS = 64  # a shorter common prefix isn't worth a call of its own
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # vLLM pins an older transformers


class TransformersSampler:
    def __init__(self, model: Any, tokenizer: Any, batch_size: int) -> None:
        self._model = model
        self._device = model.device
        self.tokenizer = tokenizer
        self._batch_size = batch_size
        self.end_ids = end_token_ids(model, tokenizer)
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "cache")
        self._can_pad = "position_ids" in self._accepted  # else padding could shift its positions
        self._can_pad_within = self._can_pad and _attends_to_all(model)

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return each prompt's completions. A batch holds whole groups, and at least one."""
        self._move(self._device)
        groups: list[list[Completion]] = [[] for _ in prompts]
        for batch in self._batches(prompts):
            completions = iter(self._decode([prompts[index] for index in batch], sampling))
            for index in batch:
                groups[index] = [next(completions) for _ in range(prompts[index].count)]
        return groups

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._move(self._device)
        parameters = dict(self._model.named_parameters())
        if unknown := sorted(weights.keys() - parameters.keys()):
            raise ValueError(f"the sampler's model has no parameter {unknown[0]}")
        for name, tensor in as_tensors(weights).items():
            parameters[name].copy_(tensor)

    def sleep(self) -> None:
        self._move(torch.device("cpu"))
        torch.cuda.empty_cache()

    def close(self) -> None:
        pass

    def _move(self, device: torch.device) -> None:
        if self._model.device != device:
            self._model.to(device)

    def _batches(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Return the prompts' indices, in an order that brings common prefixes together."""
        batches: list[list[int]] = []
        room = length = 0
        for index in sorted(range(len(prompts)), key=lambda index: tuple(prompts[index].tokens)):
            prompt = prompts[index]
            if prompt.count > room or not (self._can_pad or len(prompt.tokens) == length):
                batches.append([])
                room, length = self._batch_size, len(prompt.tokens)
            batches[-1].append(index)
            room -= prompt.count
        return batches

    def _prefill(self, prompts: Sequence[tuple[int, ...]]) -> tuple[Tensor, Any, Tensor]:
        """Return the logits, cache and mask of distinct prompts, computing a common prefix once."""
        shared = _common_length(prompts) if self._can_pad_within and len(prompts) > 1 else 0
        shared = shared if shared >= _SHARED_TOKENS else 0
        width = max(map(len, prompts))
        padded = [p[:shared] + (-1,) * (width - len(p)) + p[shared:] for p in prompts]
        ids = torch.tensor(padded, device=self._device)
        ids, mask = ids.clamp(min=0), (ids >= 0).long()
        cache = None
        if shared:
            _, cache = self._forward(ids[:1, :shared], mask[:1, :shared], None)
            cache.reorder_cache(ids.new_zeros(len(prompts)))
        return *self._forward(ids[:, shared:], mask, cache), mask

    @torch.no_grad()
    def _decode(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        device = self._device
        distinct: dict[tuple[int, ...], int] = {}
        sources = [distinct.setdefault(tuple(prompt.tokens), len(distinct)) for prompt in prompts]
        logits, cache, mask = self._prefill(list(distinct))

        rows = torch.tensor(np.repeat(sources, [prompt.count for prompt in prompts]), device=device)
        cache.reorder_cache(rows)
        logits, mask = logits[rows], mask[rows]
        draws = torch.cat([_draws(prompt, sampling) for prompt in prompts]).to(device)

        completions = [Completion() for _ in rows]
        running = completions
        sets: dict[int, list[np.ndarray]] = defaultdict(list)  # by `id` of the completion
        for step in range(sampling.max_new_tokens):
            tokens, logprobs, kept = _choose(logits, draws[:, step], sampling)
            if kept is not None:
                for one, ids in zip(running, kept_ids(kept), strict=True):
                    sets[id(one)].append(ids)
            for one, token, logprob in zip(
                running, tokens.tolist(), logprobs.tolist(), strict=True
            ):
                one.tokens.append(token)
                one.logprobs.append(logprob)
                one.truncated = not self._has_ended(one.tokens, sampling.stop)
            keep = [row for row, one in enumerate(running) if one.truncated]
            if not keep or step == sampling.max_new_tokens - 1:
                break
            if len(keep) < len(running):
                rows = torch.tensor(keep, device=device)
                cache.reorder_cache(rows)
                running = [running[row] for row in keep]
                tokens, mask, draws = tokens[rows], mask[rows], draws[rows]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits, cache = self._forward(tokens[:, None], mask, cache)
        if sets:
            for one in completions:
                one.support = Support.of(sets[id(one)])
        return completions

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        # Each family knows what its cached steps take: Mamba's, for one, must not get the mask.
        inputs = self._model.prepare_inputs_for_generation(
            ids,
            attention_mask=mask,
            use_cache=True,
            is_first_iteration=cache is None,
            **{self._cache_name: cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        output = self._model(**inputs)
        cache = getattr(output, self._cache_name, None)
        if cache is None:
            name = type(self._model).__name__
            raise ValueError(f"model.path: {name} keeps no transformers cache to sample with")
        return output.logits[:, -1].float(), cache

    def _has_ended(self, tokens: list[int], stop: tuple[str, ...]) -> bool:
        if tokens[-1] in self.end_ids:
            return True
        if not stop:
            return False
        # A token holds at least a byte. One more, as decoders drop the first token's space.
        reach = max(len(text.encode()) for text in stop) + 1
        tail = self.tokenizer.decode(tokens[-reach:])
        return any(text in tail for text in stop)


def as_tensors(weights: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    with warnings.catch_warnings():
        # Arrays in Ray's store are read-only, and samplers only read them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: torch.from_numpy(array) for name, array in weights.items()}


def kept_probs(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the softmax of tempered `[rows, V]` logits, with 0 where top-k and top-p cut."""
    if 0 < sampling.top_k < logits.shape[1]:
        least = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    probs = torch.softmax(logits, -1)
    if sampling.top_p < 1:
        ranked, order = probs.sort(descending=True, stable=True)
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p
        probs = probs.scatter(1, order, ranked.masked_fill(outside, 0))
    return probs


def kept_ids(kept: Tensor) -> list[np.ndarray]:
    """Return the set of each row of a `[rows, V]` mask, as `Support` has it."""
    rows, ids = (kept & ~kept.all(1, keepdim=True)).nonzero().T.int().cpu().numpy()
    return np.split(ids.copy(), np.searchsorted(rows, np.arange(1, len(kept))))


def _attends_to_all(model: Any) -> bool:
    """Windows and recurrent layers count the padding between a common prefix and the rest."""
    config = model.config.get_text_config()
    return (
        model.is_backend_compatible()
        and config._attn_implementation in ("sdpa", "eager")
        and not getattr(model, "_is_stateful", False)
        and not getattr(config, "sliding_window", None)
        and not getattr(config, "attention_chunk_size", None)
        # Phi-3 drops a short cache that a long input follows, as LongRoPE would outdate it.
        and (getattr(config, "rope_parameters", None) or {}).get("rope_type") != "longrope"
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
    )


def _common_length(prompts: Sequence[tuple[int, ...]]) -> int:
    """Each prompt keeps at least its last token, whose logits start the answer."""
    first, last = min(prompts), max(prompts)
    limit = min(map(len, prompts)) - 1
    return next((index for index in range(limit) if first[index] != last[index]), limit)


def _draws(prompt: Prompt, sampling: Sampling) -> Tensor:
    """One uniform number in (0, 1] per token, so that batching doesn't change the answers."""
    shape = (prompt.count, sampling.max_new_tokens)
    return torch.from_numpy(1 - np.random.default_rng(prompt.seed).random(shape))


def _choose(
    logits: Tensor, draws: Tensor, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each row's next token, its log-prob and, if asked for, the mask of its support."""
    if logits.amax(-1).isfinite().logical_not().any():
        raise ValueError("the model's logits aren't finite; if training caused it, lower train.lr")
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
        return tokens, token_logprobs(logits, tokens).logprobs, None
    probs = kept_probs(logits / sampling.temperature, sampling)
    # In fp32 a running sum near 1 would step over the rare tokens.
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
    if sampling.with_support:
        chosen = probs.gather(1, tokens[:, None])[:, 0] / cumulative[:, -1]
        return tokens, chosen.log(), probs > 0
    return tokens, token_logprobs(logits, tokens, temperature=sampling.temperature).logprobs, None
