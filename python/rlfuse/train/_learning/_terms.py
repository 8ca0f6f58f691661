"""The loss of one optimizer step, as the arguments of `rlfuse.policy_loss`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.ops import CustomObjective, Objective
from rlfuse.train._learning._batches import Batch


class Scores(NamedTuple):
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Tensors are `[N]`, and a sequence is a whole trajectory."""

    advantages: Tensor
    old_logprobs: Tensor | None = None
    token_weights: Tensor | None = None
    ref_logprobs: Tensor | None = None
    objective: Objective | CustomObjective = ops.PPO()  # noqa: RUF009
    kl: ops.KLPenalty | None = None
    entropy_coef: float = 0.0
    reduction: str = "token-mean"
    denominator: float = 1.0
    value: float | None = None  # the objective's, where `advantages` only give its gradient

    def arguments(self, take: Callable[[Tensor], Tensor] = lambda flat: flat) -> dict[str, Any]:
        """All but `entropy_coef`, which only the linear op takes. `take` lays a tensor out."""
        tensors = {
            "advantages": self.advantages,
            "old_logprobs": self.old_logprobs,
            "token_weights": self.token_weights,
            "ref_logprobs": self.ref_logprobs,
        }
        return {
            **{name: None if flat is None else take(flat) for name, flat in tensors.items()},
            "objective": self.objective,
            "kl": self.kl,
            "reduction": self.reduction,
            "denominator": self.denominator,
        }

    def couples_tokens(self) -> bool:
        """Whether a token's gradient may depend on the other tokens of its sequence."""
        objective = self.objective
        if self.reduction == "seq-mean-token-mean" or not isinstance(objective, Objective):
            return True
        summed = isinstance(objective, ops.GSPO | ops.GMPO | ops.VESPO)
        summed |= getattr(objective, "level", None) == "sequence"
        return summed and self.old_logprobs is not None

    def evaluate(self, batch: Batch, scores: Scores) -> ops.Loss:
        """Return the loss of given scores, which may carry a gradient."""
        terms = self if self.value is None else replace(self, advantages=0 * self.advantages)
        layout: dict[str, Any] = {"mask": batch.live, "cu_seqlens": batch.cu_seqlens}
        result = ops.policy_loss(scores.logprobs, **terms.arguments(), **layout)
        loss = result.loss + (self.value or 0.0)
        if self.entropy_coef:
            # `-coef * entropy` has the form of REINFORCE's `-A * l`, and is reduced likewise.
            bonus = Terms(
                advantages=torch.full_like(self.advantages, self.entropy_coef),
                objective=ops.Reinforce(),
                reduction=self.reduction,
                denominator=self.denominator,
            )
            loss = loss + ops.policy_loss(scores.entropy, **bonus.arguments(), **layout).loss
        return replace(result, loss=loss)
