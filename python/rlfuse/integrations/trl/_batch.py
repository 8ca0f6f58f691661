"""TRL's micro-batches on our head, and their rows dealt anew so that groups stay together."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlfuse.models import OutputHead, Result, causal_lm, run_head, sharing_obstacle
from rlfuse.ops import Loss, TokenScores, linear_logprobs, linear_policy_loss

Inputs = dict[str, Any]  # one of TRL's micro-batches

_BY_ROW = {
    "prompt_ids",
    "prompt_mask",
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "sampling_mask",
    "advantages",
    "old_per_token_logps",
    "ref_per_token_logps",
    "sampling_per_token_logps",
}


def live_tokens(inputs: Inputs) -> Tensor:
    live: Tensor = inputs["completion_mask"] != 0
    return live & (inputs["tool_mask"] != 0) if "tool_mask" in inputs else live


def row_advantages(inputs: Inputs) -> Tensor:
    """`[B, 1]`, or a subclass's `[B, T]`."""
    advantages: Tensor = inputs["advantages"]
    return advantages.reshape(len(advantages), -1)


def with_targets(sets: Tensor, targets: Tensor) -> Tensor:
    """In TRL the target always belongs to its set, so an empty set gives a log-prob of 0."""
    return torch.cat([sets, targets[..., None]], dim=-1)


@dataclass(frozen=True)
class Completions:
    """Like TRL, its methods take and return per-token tensors of the completions alone.

    Under a sampling mask, log-probs are over each token's set and the entropy is over the whole
    vocabulary, which takes a second call of the head.
    """

    input_ids: Tensor
    attention_mask: Tensor
    live: Tensor  # [B, completion length]
    sampling_mask: Tensor | None  # [B, completion length, K], padded with -1
    trainer: Any  # for its temperature and its precision

    @classmethod
    def from_inputs(cls, inputs: Inputs, trainer: Any) -> "Completions":
        return cls(
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            live_tokens(inputs),
            inputs.get("sampling_mask"),
            trainer,
        )

    def score(
        self, model: nn.Module, entropy: bool = False, sample_below: float | None = None
    ) -> TokenScores:
        def op(head: Inputs) -> TokenScores:
            dense = partial(linear_logprobs, **head, entropy=entropy, sample_below=sample_below)
            if self.sampling_mask is None:
                return dense()
            scores = linear_logprobs(**head, support=self._support)
            return replace(scores, entropy=dense().entropy) if entropy else scores

        return self._run(model, op)

    def policy_loss(
        self, model: nn.Module, old: Tensor | None, advantages: Tensor, **options: Any
    ) -> Loss:
        def op(head: Inputs) -> Loss:
            out = linear_policy_loss(
                **head, old_logprobs=old, advantages=advantages, support=self._support, **options
            )
            if self.sampling_mask is None:
                return out
            with torch.no_grad():
                whole = linear_logprobs(**head, entropy=True)
            return replace(out, entropy=whole.entropy)

        return self._run(model, op)

    @property
    def _start(self) -> int:
        return self.input_ids.shape[1] - self.live.shape[1]

    @property
    def _targets(self) -> Tensor:
        return self.input_ids[:, self._start :]

    @property
    def _support(self) -> Tensor | None:
        sets = self.sampling_mask
        return None if sets is None else with_targets(sets, self._targets)

    def _run(self, model: nn.Module, op: Callable[[Inputs], Result]) -> Result:
        start, trainer = self._start, self.trainer
        # The trainer's first line says why not, so there is no warning.
        groups = None if sharing_obstacle(model, causal_lm(model)) else "auto"

        def on_completions(hidden: Tensor, head: OutputHead, live: Tensor) -> Result:
            hidden, weight, fp32 = hidden[:, start:], head.weight, trainer.args.cast_lm_head_to_fp32
            if fp32:
                hidden, weight = hidden.float(), weight.float()
            rows = {"hidden": hidden, "targets": self._targets, "mask": live[:, start:]}
            with torch.autocast(hidden.device.type, enabled=False) if fp32 else nullcontext():
                return op(
                    dict(rows, weight=weight, temperature=trainer.temperature, **head.options)
                )

        wanted = nn.functional.pad(self.live, (start, 0))
        with trainer.accelerator.autocast():
            return run_head(
                model, self.input_ids, self.attention_mask, wanted, groups, on_completions
            )


class MicroBatches:
    """Micro-batches whose gradients will be added up, cut anew into as many parts by prompt.

    With `skip`, the rows whose advantages are 0 are in parts of their own, the `skipped`. The
    parts' scores go back to the micro-batches, since TRL logs means of those batches' means.
    """

    def __init__(self, batches: list[Inputs], skip: bool = False) -> None:
        self._batches, self._taken = batches, 0
        self._rows = batches[0] if len(batches) == 1 else _joined(batches)
        live = live_tokens(self._rows)
        self._all = list(range(len(live)))
        self._scores = live.new_zeros(2, *live.shape, dtype=torch.float32)
        self.parts, self.skipped = [self._all], list[list[int]]()
        if skip or len(batches) > 1:
            prompts = self._rows["prompt_ids"].unique(dim=0, return_inverse=True)[1]
            needed = (live & (row_advantages(self._rows) != 0) if skip else live).any(1)
            self.parts = self._cut(prompts.where(needed, -1))
            self.skipped = [x for x in self._cut(prompts.where(live.any(1) & ~needed, -1)) if x]

    def _cut(self, prompts: Tensor) -> list[list[int]]:
        """The largest groups go first, each into the first part that has room for all of it."""
        groups: dict[int, list[int]] = {}
        for row, prompt in enumerate(prompts.tolist()):
            if prompt >= 0:
                groups.setdefault(prompt, []).append(row)
        size = len(prompts) // len(self._batches)
        parts: list[list[int]] = [[] for _ in self._batches]
        for group in sorted(groups.values(), key=len, reverse=True):
            while group:
                part = next((x for x in parts if len(x + group) <= size), min(parts, key=len))
                room = size - len(part)
                part += group[:room]
                del group[:room]
        return [sorted(part) for part in parts]

    @property
    def is_done(self) -> bool:
        return self._taken == len(self._batches)

    def waits_for(self, inputs: Inputs) -> bool:
        return not self.is_done and self._batches[self._taken] is inputs

    def next_part(self) -> list[int]:
        self._taken += 1
        return self.parts[self._taken - 1]

    def inputs(self, part: list[int]) -> Inputs:
        """An empty part is one masked row. Its passes keep the ranks in step, and give the
        optimizer the gradients of zero that it would have had."""
        if part == self._all:
            return self._rows
        inputs = {key: self._rows[key][part or [0]] for key in _BY_ROW & self._rows.keys()}
        if not part:
            inputs["completion_mask"].zero_()
        return inputs

    def put(self, part: list[int], logprobs: Any, entropy: Any = None) -> None:
        for kept, scores in zip(self._scores, (logprobs, entropy), strict=True):
            if part and scores is not None:
                kept[part] = scores.detach().to(kept)

    def results(self) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """Each micro-batch, with its log-probs and entropy."""
        shares = self._scores.chunk(len(self._batches), 1)
        for inputs, scores in zip(self._batches, shares, strict=True):
            logprobs, entropy = scores[..., : inputs["completion_ids"].shape[1]]
            yield inputs, logprobs, entropy


def _joined(batches: list[Inputs]) -> Inputs:
    """TRL has cut each batch to its own longest completion."""
    joined = {}
    for key in _BY_ROW & batches[0].keys():
        rows = [row for batch in batches for row in batch[key]]
        joined[key] = pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)
    return joined
