"""Sample from a transformers model, computing each prompt once for all of its answers.

This is a loop of its own, not `generate`, which repeats the prompt per answer and blends in the
checkpoint's top-k, penalties and other defaults.
"""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlfuse.ops import token_logprobs
from rlfuse.rollout._checkpoint import end_token_ids
from rlfuse.rollout._records import Completion, Prompt, Sampling


class TransformersSampler:
    def __init__(self, model: Any, tokenizer: Any, batch_size: int) -> None:
        self._model = model
        self.tokenizer = tokenizer
        self._batch_size = batch_size
        self.end_ids = end_token_ids(model, tokenizer)
        self._accepted = set(inspect.signature(model.forward).parameters)

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return each prompt's completions. A batch holds whole groups, and at least one."""
        per_batch = max(self._batch_size // max(prompt.count for prompt in prompts), 1)
        if "position_ids" not in self._accepted:
            per_batch = 1  # padding could shift its positions
        groups = []
        for start in range(0, len(prompts), per_batch):
            batch = prompts[start : start + per_batch]
            completions = iter(self._decode(batch, sampling))
            groups += [[next(completions) for _ in range(prompt.count)] for prompt in batch]
        return groups

    def text(self, completion: Completion) -> str:
        tokens = completion.tokens
        spoken = tokens[:-1] if tokens[-1] in self.end_ids else tokens
        return str(self.tokenizer.decode(spoken, skip_special_tokens=True))

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        with warnings.catch_warnings():
            # Arrays in Ray's store are read-only, and are only read here.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            for name, parameter in self._model.named_parameters():
                if name in weights:
                    parameter.copy_(torch.from_numpy(weights[name]))

    def sleep(self) -> None:
        torch.cuda.empty_cache()

    def close(self) -> None:
        pass

    @torch.no_grad()
    def _decode(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        device = self._model.device
        width = max(len(prompt.tokens) for prompt in prompts)
        padded = [[-1] * (width - len(p.tokens)) + list(p.tokens) for p in prompts]
        ids = torch.tensor(padded, device=device)
        mask = (ids >= 0).long()
        logits, cache = self._forward(ids.clamp(min=0), mask, None)

        counts = torch.tensor([prompt.count for prompt in prompts], device=device)
        rows = torch.repeat_interleave(counts)
        cache.reorder_cache(rows)
        logits, mask = logits[rows], mask[rows]
        draws = torch.cat([_draws(prompt, sampling) for prompt in prompts]).to(device)

        completions = [Completion() for _ in rows]
        running = completions
        for step in range(sampling.max_new_tokens):
            tokens, logprobs = _choose(logits, draws[:, step], sampling)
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
        return completions

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        # Each family knows what its cached steps take: Mamba's, for one, must not get the mask.
        inputs = self._model.prepare_inputs_for_generation(
            ids,
            cache=cache,
            attention_mask=mask,
            use_cache=True,
            is_first_iteration=cache is None,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        output = self._model(**inputs)
        if getattr(output, "cache", None) is None:
            name = type(self._model).__name__
            raise ValueError(f"model.path: {name} keeps no transformers cache to sample with")
        return output.logits[:, -1].float(), output.cache

    def _has_ended(self, tokens: list[int], stop: tuple[str, ...]) -> bool:
        if tokens[-1] in self.end_ids:
            return True
        if not stop:
            return False
        # A token holds at least a byte. One more, as decoders drop the first token's space.
        reach = max(len(text.encode()) for text in stop) + 1
        tail = self.tokenizer.decode(tokens[-reach:])
        return any(text in tail for text in stop)


def _draws(prompt: Prompt, sampling: Sampling) -> Tensor:
    """One uniform number in (0, 1] per token, so that batching doesn't change the answers."""
    shape = (prompt.count, sampling.max_new_tokens)
    return torch.from_numpy(1 - np.random.default_rng(prompt.seed).random(shape))


def _choose(logits: Tensor, draws: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return each row's next token and its log-prob."""
    if logits.amax(-1).isfinite().logical_not().any():
        raise ValueError("the model's logits aren't finite; if training caused it, lower train.lr")
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
        return tokens, token_logprobs(logits, tokens).logprobs
    probs = torch.softmax(logits / sampling.temperature, -1)
    if sampling.top_p < 1:
        ranked, order = probs.sort(descending=True, stable=True)
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p
        probs = probs.scatter(1, order, ranked.masked_fill(outside, 0))
    # In fp32 a running sum near 1 would step over the rare tokens.
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
    return tokens, token_logprobs(logits, tokens, temperature=sampling.temperature).logprobs
