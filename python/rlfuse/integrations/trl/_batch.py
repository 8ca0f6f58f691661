"""TRL's micro-batches on our head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rlfuse.models import OutputHead, Result, causal_lm, run_head, sharing_obstacle
from rlfuse.ops import Loss, TokenScores, linear_logprobs, linear_policy_loss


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

    @classmethod
    def from_inputs(cls, inputs: dict[str, Any]) -> "Completions":
        live = inputs["completion_mask"] != 0
        return cls(
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            live & (inputs["tool_mask"] != 0) if "tool_mask" in inputs else live,
            inputs.get("sampling_mask"),
        )

    def score(
        self,
        model: nn.Module,
        temperature: float,
        entropy: bool = False,
        sample_below: float | None = None,
    ) -> TokenScores:
        def op(hidden: Tensor, head: OutputHead, live: Tensor) -> TokenScores:
            rows = hidden, head.weight, self._targets, live
            common = {**head.options, "temperature": temperature}
            if self.sampling_mask is None:
                return linear_logprobs(*rows, **common, entropy=entropy, sample_below=sample_below)
            scores = linear_logprobs(*rows, **common, support=self._support)
            if not entropy:
                return scores
            whole = linear_logprobs(*rows, **common, entropy=True, sample_below=sample_below)
            return replace(scores, entropy=whole.entropy)

        return self._run(model, op)

    def policy_loss(
        self,
        model: nn.Module,
        old: Tensor | None,
        advantages: Tensor,
        temperature: float,
        **options: Any,
    ) -> Loss:
        def op(hidden: Tensor, head: OutputHead, live: Tensor) -> Loss:
            rows = hidden, head.weight, self._targets
            common = {**head.options, "temperature": temperature}
            out = linear_policy_loss(
                *rows, old, advantages, live, support=self._support, **common | options
            )
            if self.sampling_mask is None:
                return out
            with torch.no_grad():
                whole = linear_logprobs(*rows, live, **common, entropy=True)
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
        """In TRL the target always belongs to its set, so an empty set gives a log-prob of 0."""
        if self.sampling_mask is None:
            return None
        return torch.cat([self.sampling_mask, self._targets[..., None]], dim=-1)

    def _run(self, model: nn.Module, op: Callable[[Tensor, OutputHead, Tensor], Result]) -> Result:
        """Equal prompts are computed once where that is exact. The user didn't ask: no warning."""
        start, groups = self._start, None
        if sharing_obstacle(model, causal_lm(model)) is None:
            groups = self.input_ids[:, :start].unique(dim=0, return_inverse=True)[1]

        def on_completions(hidden: Tensor, head: OutputHead, live: Tensor) -> Result:
            return op(hidden[:, start:], head, live[:, start:])

        wanted = nn.functional.pad(self.live, (start, 0))
        return run_head(model, self.input_ids, self.attention_mask, wanted, groups, on_completions)
