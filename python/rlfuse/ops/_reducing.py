"""Weighting and reducing losses per token that no kernel sums."""

import torch
from torch import Tensor

from rlfuse.backends import Reduction, TokenInputs, grand_total, token_shares
from rlfuse.ops import _inputs, _token_loss
from rlfuse.ops._inputs import Layout
from rlfuse.ops._objectives import Code

_PLAIN = ("mean", "sum")
_REDUCTIONS = (*_PLAIN, "none", "token-mean", "seq-mean-token-mean", "seq-mean-token-sum")


def own_names(
    reduction: str, denominator: float | Tensor | None
) -> tuple[str, float | Tensor | None]:
    """Turns torch's `mean` and `sum` into `policy_loss`'s terms."""
    if _inputs.choice("reduction", reduction, _REDUCTIONS) not in _PLAIN:
        return reduction, denominator
    return "token-mean", 1.0 if reduction == "sum" and denominator is None else denominator


class Reducer:
    """A reduced loss is `scale * sum(shares * weights * losses)`, in the layout's 2-D shape."""

    def __init__(
        self,
        layout: Layout,
        token_weights: Tensor | None,
        reduction: str,
        denominator: float | Tensor | None,
    ) -> None:
        inputs = TokenInputs(layout.lead, None, None, None, None, None, None)
        call = _token_loss.describe(
            inputs, Code("kl_only"), None, *own_names(reduction, denominator)
        )
        if not torch.compiler.is_compiling():
            _inputs.denominator_value("denominator", call.denominator.tensor)
        self._layout, self._sequences = layout, layout.sequences()
        self.per_token = call.formula.reduction == Reduction.NONE
        self.shares, self.scale = token_shares(
            self._sequences, call.formula.reduction, call.denominator
        )
        self.weighted_shares = self.shares
        if token_weights is not None:
            weights = layout.per_token_or_sequence("token_weights", token_weights)
            self.weighted_shares = self.shares * self._sequences.read(weights)

    def reduce(self, losses: Tensor, shares: Tensor) -> Tensor:
        # Masking last also keeps a NaN upstream out of the masked tokens' gradients.
        losses = self._sequences.read(losses * shares)
        return self.scale * (
            self._layout.restore(losses) if self.per_token else grand_total(losses)
        )

    def metrics(self, **per_token: Tensor) -> dict[str, Tensor]:
        """The counts, and the means of `per_token` over the live tokens."""
        lengths = self._sequences.sum(self._sequences.live)
        count = lengths.sum()
        means = {
            name: grand_total(self._sequences.read(x.detach().reshape(self.shares.shape)))
            / count.clamp(min=1)
            for name, x in per_token.items()
        }
        return {"live_tokens": count, "live_sequences": lengths.sign().sum(), **means}
