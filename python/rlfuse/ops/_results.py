"""What the ops return."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TokenScores:
    """Differentiable per-token scores, 0 wherever `mask`, the mask in effect, is false."""

    logprobs: Tensor
    entropy: Tensor | None
    mask: Tensor


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A loss and its metrics, which are detached 0-d tensors on the input's device.

    The linear ops also give the detached `logprobs` and `entropy`.
    """

    loss: Tensor
    metrics: dict[str, Tensor]
    logprobs: Tensor | None = None
    entropy: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ImportanceWeights:
    """Per-token `weights`, to pass as `token_weights`, and their metrics."""

    weights: Tensor
    metrics: dict[str, Tensor]
