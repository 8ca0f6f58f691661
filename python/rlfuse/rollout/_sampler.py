"""Sample from a transformers model, computing each prompt once for all of its answers.

This is a loop of its own, not `generate`, which repeats the prompt per answer and blends in the
checkpoint's top-k, penalties and other defaults.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rlfuse.models import TreeDecoder
from rlfuse.ops import token_logprobs
from rlfuse.rollout._checkpoint import end_token_ids
from rlfuse.rollout._records import Completion, Prompt, Sampling, Support
from rlfuse.rollout._weights import Adapters, parameters_of

_SHARED_TOKENS = 64  # a shorter common prefix isn't worth a call of its own
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # vLLM pins an older transformers
_LARGE_WEIGHT = 2**16  # for a smaller one, oneDNN's longer call doesn't pay
_BLOCK = 256  # tokens
_RANKED = (256, 4096)  # tokens to try for top-p, before all


class TransformersSampler:
    def __init__(
        self, model: Any, tokenizer: Any, batch_size: int, adapters: Adapters | None = None
    ) -> None:
        self._model, self._adapters = model, adapters
        self._device = model.device
        self.tokenizer = tokenizer
        self._batch_size = batch_size
        self.end_ids = end_token_ids(model, tokenizer)
        self._can_pad = _takes_positions(model)

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return each prompt's completions. A batch holds whole groups, and at least one."""
        self._move(self._device)
        groups: list[list[Completion]] = [[] for _ in prompts]
        for batch in self._batches(prompts):
            with torch.no_grad(), _onednn_matmuls(self._model):
                completions = iter(self._decode([prompts[index] for index in batch], sampling))
            for index in batch:
                groups[index] = [next(completions) for _ in range(prompts[index].count)]
        return groups

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._move(self._device)
        parameters = dict(self._model.named_parameters())
        for name, tensor in parameters_of(weights, self._adapters):
            if name not in parameters:
                raise ValueError(f"the sampler's model has no parameter {name}")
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

    def _decode(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        distinct: dict[tuple[int, ...], int] = {}
        numbers = [distinct.setdefault(tuple(prompt.tokens), len(distinct)) for prompt in prompts]
        sources = np.repeat(numbers, [prompt.count for prompt in prompts]).tolist()
        kind = TreeDecoder if TreeDecoder.suits(self._model) else CacheDecoder
        decoder = kind(self._model, list(distinct), sources)
        draws = torch.cat([_draws(prompt, sampling) for prompt in prompts]).to(self._device)

        completions = [Completion() for _ in sources]
        running = completions
        sets: dict[int, list[np.ndarray]] = defaultdict(list)  # by `id` of the completion
        for step in range(sampling.max_new_tokens):
            tokens, logprobs, kept = _choose(decoder.logits, draws[:, step], sampling)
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
                keep = decoder.keep(keep)
                running, tokens, draws = [running[row] for row in keep], tokens[keep], draws[keep]
            decoder.step(tokens)
        if sets:
            for one in completions:
                one.support = Support.of(sets[id(one)])
        return completions

    def _has_ended(self, tokens: list[int], stop: tuple[str, ...]) -> bool:
        if tokens[-1] in self.end_ids:
            return True
        if not stop:
            return False
        # A token holds at least a byte. One more, as decoders drop the first token's space.
        reach = max(len(text.encode()) for text in stop) + 1
        tail = self.tokenizer.decode(tokens[-reach:])
        return any(text in tail for text in stop)


class CacheDecoder:
    """As `TreeDecoder`, for any model: through its own cache, with a copy of it for each row."""

    def __init__(
        self, model: Any, prompts: Sequence[tuple[int, ...]], sources: Sequence[int]
    ) -> None:
        self._model, self._cache = model, cast(Any, None)
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "cache")
        shared = _common_length(prompts) if len(prompts) > 1 and _attends_to_all(model) else 0
        shared = shared if shared >= _SHARED_TOKENS else 0
        width = max(map(len, prompts))
        padded = [p[:shared] + (-1,) * (width - len(p)) + p[shared:] for p in prompts]
        ids = torch.tensor(padded, device=model.device)
        ids, self._mask = ids.clamp(min=0), (ids >= 0).long()
        if shared:
            self._forward(ids[:1, :shared], self._mask[:1, :shared])
            self._cache.reorder_cache(ids.new_zeros(len(prompts)))
        self.logits = self._forward(ids[:, shared:], self._mask)[list(sources)]
        self.keep(sources)

    def keep(self, rows: Sequence[int]) -> list[int]:
        index = torch.tensor(rows, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]
        return list(rows)

    def step(self, tokens: Tensor) -> None:
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        self.logits = self._forward(tokens[:, None], self._mask)

    def _forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        # Each family knows what its cached steps take: Mamba's, for one, must not get the mask.
        inputs = self._model.prepare_inputs_for_generation(
            ids,
            attention_mask=mask,
            use_cache=True,
            is_first_iteration=self._cache is None,
            **{self._cache_name: self._cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        output = self._model(**inputs)
        self._cache = getattr(output, self._cache_name, None)
        if self._cache is None:
            name = type(self._model).__name__
            raise ValueError(f"model.path: {name} keeps no transformers cache to sample with")
        return cast(Tensor, output.logits[:, -1].float())


@contextmanager
def _onednn_matmuls(model: Any) -> Iterator[None]:
    """For the few rows of a step, torch's usual MKL takes up to twice as long."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    suits = on_x86 and model.device.type == "cpu" and torch.backends.mkldnn.is_available()
    layers = [
        module
        for module in (model.modules() if suits else ())
        if type(module) is nn.Linear
        and module.weight.dtype == torch.float32
        and module.weight.numel() >= _LARGE_WEIGHT
        and "forward" not in vars(module)
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_onednn_linear, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Any:
    if not x.numel():  # an expert that no token chose
        return nn.functional.linear(x, weight, bias)
    # The public way to oneDNN needs a second copy of the weight, in its own layout.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def kept_probs(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the softmax of tempered `[rows, V]` logits, with 0 where top-k and top-p cut."""
    if 0 < sampling.top_k < logits.shape[1]:
        least = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    probs = torch.softmax(logits, -1)
    if sampling.top_p < 1:
        probs.masked_fill_(_outside_top_p(probs, sampling.top_p), 0)
    return probs


def _outside_top_p(probs: Tensor, top_p: float) -> Tensor:
    """Sorts only the likeliest tokens where they are enough. Of equal ones, low ids come first."""
    for count in (*_RANKED, probs.shape[1]):
        ranked = probs.topk(min(count, probs.shape[1])).values
        inside = ranked.cumsum(1) - ranked < top_p
        if not inside[:, -1].any():
            break
    least = ranked.gather(1, inside.sum(1, keepdim=True) - 1)
    outside, tied = probs < least, ranked == least
    if (tied & ~inside).any():
        equal = probs == least
        outside |= equal & (equal.cumsum(1) > (tied & inside).sum(1, keepdim=True))
    return outside


def kept_ids(kept: Tensor) -> list[np.ndarray]:
    """Return the set of each row of a `[rows, V]` mask, as `Support` has it."""
    rows, ids = (kept & ~kept.all(1, keepdim=True)).nonzero().T.int().cpu().numpy()
    return np.split(ids.copy(), np.searchsorted(rows, np.arange(1, len(kept))))


def _takes_positions(model: Any) -> bool:
    """Else padding could shift its positions."""
    return "position_ids" in inspect.signature(model.forward).parameters


def _attends_to_all(model: Any) -> bool:
    """Windows and recurrent layers count the padding between a common prefix and the rest."""
    config = model.config.get_text_config()
    return (
        _takes_positions(model)
        and model.is_backend_compatible()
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
    tempered = logits if sampling.temperature == 1 else logits / sampling.temperature
    probs = kept_probs(tempered, sampling)
    # A running sum over the whole vocabulary is slow, so find the draw's block first.
    spare = -probs.shape[1] % _BLOCK
    blocks = (nn.functional.pad(probs, (0, spare)) if spare else probs).unflatten(1, (-1, _BLOCK))
    rows = torch.arange(len(probs), device=probs.device)
    block, draws = _locate(blocks.sum(2), draws)
    tokens = block * _BLOCK + _locate(blocks[rows, block], draws)[0]
    if sampling.with_support:
        return tokens, (probs[rows, tokens] / probs.sum(1)).log(), probs > 0
    return tokens, token_logprobs(logits, tokens, temperature=sampling.temperature).logprobs, None


def _locate(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that each row's draw falls in, and how far into it, again in (0, 1]."""
    # In fp32 a running sum near 1 would step over the rare tokens.
    edges = nn.functional.pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    target = draws[:, None] * edges[:, -1:]
    after = torch.searchsorted(edges, target)
    start, stop = edges.gather(1, after - 1), edges.gather(1, after)
    return after[:, 0] - 1, ((target - start) / (stop - start))[:, 0]
