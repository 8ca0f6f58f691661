"""TRL's micro-batches, in the form that `rlfuse.models` takes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlfuse import models
from rlfuse.models._sharing import _obstacle
from rlfuse.models._wrappers import causal_lm
from rlfuse.ops import Loss, TokenScores


@dataclass(frozen=True)
class Batch:
    """Like TRL, its methods take and return per-token tensors of the completions alone."""

    input_ids: Tensor
    attention_mask: Tensor
    live: Tensor  # [B, completion length]

    @classmethod
    def from_inputs(cls, inputs: dict[str, Any]) -> "Batch":
        live = inputs["completion_mask"] != 0
        return cls(
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            live & (inputs["tool_mask"] != 0) if "tool_mask" in inputs else live,
        )

    def score(self, model: nn.Module, temperature: float, entropy: bool = False) -> TokenScores:
        out = models.score(
            model, self.input_ids, temperature=temperature, entropy=entropy, **self._rows(model)
        )
        return TokenScores(
            logprobs=out.logprobs[:, self._start :],
            entropy=None if out.entropy is None else out.entropy[:, self._start :],
            mask=self.live,
        )

    def policy_loss(
        self, model: nn.Module, old: Tensor | None, advantages: Tensor, **options: Any
    ) -> Loss:
        for name in ("ref_logprobs", "token_weights"):
            options[name] = self._widen(options.get(name))
        old, advantages = self._widen(old), self._widen(advantages)
        out = models.policy_loss(
            model, self.input_ids, old, advantages, **self._rows(model), **options
        )
        assert out.logprobs is not None
        assert out.entropy is not None
        logprobs, entropy = out.logprobs[:, self._start :], out.entropy[:, self._start :]
        return Loss(loss=out.loss, metrics=out.metrics, logprobs=logprobs, entropy=entropy)

    @property
    def _start(self) -> int:
        return self.input_ids.shape[1] - self.live.shape[1]

    def _widen(self, x: Any) -> Any:
        per_token = x is not None and x.shape == self.live.shape
        return nn.functional.pad(x, (self._start, 0)) if per_token else x

    def _rows(self, model: nn.Module) -> dict[str, Any]:
        """Equal prompts are computed once where that is exact. The user didn't ask: no warning."""
        groups = None
        if _obstacle(model, causal_lm(model), self.input_ids.shape[1]) is None:
            groups = self.input_ids[:, : self._start].unique(dim=0, return_inverse=True)[1]
        loss_mask = self._widen(self.live)
        return {"attention_mask": self.attention_mask, "loss_mask": loss_mask, "groups": groups}
