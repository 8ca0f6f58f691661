"""What every backend does: fill buffers that the op allocated, from input that the op checked.

The enums are mirrored in `csrc/kernels.h`, and `csrc/bindings.cpp` reads the records by name.
"""

from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Estimator(IntEnum):
    NONE = 0
    K1 = 1
    K2 = 2
    K3 = 3
    ABS = 4


class Reduction(IntEnum):
    TOKEN_MEAN = 0
    SEQ_MEAN_TOKEN_MEAN = 1
    SEQ_MEAN_TOKEN_SUM = 2
    NONE = 3


class GroupBaseline(IntEnum):
    GRPO = 0
    DR_GRPO = 1
    RLOO = 2


class Softmax(NamedTuple):
    """The softmax of `scale * y`, where `y` is `tanh(squash * x)`, or `x` if `squash` is 0.

    `scale` may be a tensor, with a value for each row.
    """

    squash: float
    scale: float | Tensor

    def of_rows(self, rows: Tensor) -> "Softmax":
        return self._replace(scale=self.scale[rows]) if isinstance(self.scale, Tensor) else self

    def parts(self) -> tuple[Tensor | None, float, float]:
        """As the kernels take it: the rows' scales if they differ, the squash and the one scale."""
        if isinstance(self.scale, Tensor):
            return self.scale, self.squash, 1.0
        return None, self.squash, self.scale


class Distribution(NamedTuple):
    """Rows of logits in the working precision, with their `stats` from `logprobs_forward`."""

    logits: Tensor
    softmax: Softmax
    stats: Tensor


class SparseRows(NamedTuple):
    """A matrix whose row i has the `values` at int32 `columns` in `offsets[i]:offsets[i + 1]`."""

    offsets: Tensor
    columns: Tensor
    values: Tensor


class Formula(NamedTuple):
    """The switches of a token loss. Triton compiles a kernel for each combination in use.

    `kind` names a function in each backend's objectives. `summed` says that it is given a sum over
    the sequence, and `sequence_level` that its ratio is the sequence's.
    """

    kind: str
    summed: int
    sequence_level: int
    estimator: int
    straight_through: int
    ratio_weighted: int
    reduction: int


class Constants(NamedTuple):
    """The numbers of a token loss, which may change from step to step at no cost."""

    p0: float
    p1: float
    p2: float
    p3: float
    kl_coef: float
    kl_max: float


class AdpoConstants(NamedTuple):
    """A fixed temperature is `alpha = tau_min = 0`. The last two are flags."""

    tau: float
    alpha: float
    tau_min: float
    beta_reward: float
    beta_kl: float
    drop_failed: float
    length_normalize: float


class Denominator(NamedTuple):
    """A 0-d tensor, else `value`, else (when `value` is negative) the op's own count."""

    tensor: Tensor | None
    value: float


class TokenInputs(NamedTuple):
    """Strided 2-D operands, broadcast along dimensions of size 1.

    Per-token ones are `[B, T]`, or `[1, N]` with `cu_seqlens`; per-sequence ones are `[B, 1]`.
    A missing `old` or `reference` is `current`, missing advantages are 0 and missing weights 1.
    """

    current: Tensor
    old: Tensor | None
    advantages: Tensor | None
    reference: Tensor | None
    weights: Tensor | None
    mask: Tensor | None
    cu_seqlens: Tensor | None


class GaeInputs(NamedTuple):
    """Laid out as `TokenInputs`. Missing values are 0."""

    rewards: Tensor
    values: Tensor | None
    next_values: Tensor | None
    terminated: Tensor | None
    truncated: Tensor | None
    mask: Tensor | None
    cu_seqlens: Tensor | None


class TdInputs(NamedTuple):
    """The two critics' operands are `[2, B]`, `alpha` is 0-d and the others are `[1, B]`."""

    values: Tensor
    next_values: Tensor
    next_logprobs: Tensor | None
    rewards: Tensor
    terminated: Tensor | None
    mask: Tensor | None
    alpha: Tensor | None


class Groups(NamedTuple):
    """Group g is the rows `order[offsets[g]:offsets[g + 1]]`. Some groups may be empty."""

    order: Tensor
    offsets: Tensor


class Launch(NamedTuple):
    """Where a compiled kernel runs."""

    parallelism: int  # CPU threads, or the blocks that fill the GPU
    device: int = 0
    stream: int = 0
    splits_rows: bool = False  # whether the vocabulary kernels need scratch for parts of rows


# The entries of the summary vectors. A scale is 1 / denominator, which gradients still lack.
TOKEN_SUMMARY = (
    "scale",
    "live_tokens",
    "live_sequences",
    "clip_fraction",
    "clip_fraction_low",
    "clip_fraction_high",
    "dual_clip_fraction",
    "approx_kl",
    "kl",
)
ADPO_SUMMARY = (
    "group_scale",
    "token_scale",
    "live_tokens",
    "live_sequences",
    "live_groups",
    "dropped_prompts",
    "loss",
    "mean_tau",
    "kl_penalty",
    "anchor_kl",
)
TD_SUMMARY = ("scale", "live_tokens", "live_sequences", "mean_value", "mean_target", "td_error")


class Backend(Protocol):
    """Logits and their gradients are `[B, T, V]` with a last stride of 1, making `N = B T` rows.

    Per-row tensors and all other outputs are contiguous.
    """

    def logprobs_forward(
        self,
        logits: Tensor,
        targets: Tensor,
        mask: Tensor,
        softmax: Softmax,
        logprobs: Tensor,
        entropy: Tensor | None,
        stats: Tensor,
    ) -> None:
        """`stats` is `[N, 3]`: max y, the log of the sum of exp(scale (y - max y)), entropy.

        A target outside the row gives a NaN log-prob and valid stats, as a shard needs.
        """

    def logprobs_backward(
        self,
        logits: Tensor,
        targets: Tensor,
        mask: Tensor,
        softmax: Softmax,
        stats: Tensor,
        grad_logprobs: Tensor,
        grad_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        """`out` may be `logits`, or a half-precision buffer for fp32 logits."""

    def count_kept(
        self, logits: Tensor, softmax: Softmax, stats: Tensor, thresholds: Tensor, counts: Tensor
    ) -> None:
        """Each row's sum of its tokens' chances, `min(p / threshold, 1)`. A NaN counts as 0.

        `logits` are in the working precision, and `stats` are `logprobs_forward`'s.
        """

    def select_kept(
        self,
        logits: Tensor,
        softmax: Softmax,
        stats: Tensor,
        thresholds: Tensor,
        uniforms: Tensor,
        targets: Tensor,
        offsets: Tensor,
        ids: Tensor,
        kept_logits: Tensor,
    ) -> None:
        """Systematic sampling by those chances, with 1 for the target's.

        A running sum of the chances starts at the row's uniform number, and a token is kept if it
        takes that sum to the next whole number. Row i's int32 ids and logits go to the start of
        `offsets[i]:offsets[i + 1]`, as many as fit. The other slots are left as they are.
        """

    def sampled_dots(
        self, hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, out: Tensor
    ) -> None:
        """`out[e] = hidden[rows[e]] . weight[ids[e]]`, or -inf for a negative id.

        Both are matrices with a last stride of 1, and the indices are int32. `weight` has the dtype
        of `hidden`, or is fp32 and read as rounded to it.
        """

    def sparse_product(
        self,
        sparse: SparseRows,
        table: Tensor,
        rounding: torch.dtype,
        accumulate: bool,
        out: Tensor,
    ) -> None:
        """Writes `sparse @ table` to `out`, or adds it. `table` is read as `weight` is above."""

    def full_kl_forward(
        self, logits: Tensor, ref: Tensor, mask: Tensor, scale: float, kl: Tensor, stats: Tensor
    ) -> None:
        """`stats` is `[N, 5]`: the max and log-sum of each side, and the KL."""

    def full_kl_backward(
        self,
        logits: Tensor,
        ref: Tensor,
        mask: Tensor,
        scale: float,
        stats: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None: ...

    def divergence_forward(
        self, student: Distribution, teacher: Distribution, beta: float, sums: Tensor
    ) -> None:
        """`sums` is `[N, 2]`: the divergence, and the student's KL that is part of it.

        That is 0 if `beta` is 0, KL(s || t) if it is 1, and KL(s || beta t + (1 - beta) s) between.
        The sums of a vocabulary's shards add up.
        """

    def divergence_backward(
        self,
        student: Distribution,
        teacher: Distribution,
        beta: float,
        sums: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None:
        """`out` may be either side's logits, or a half-precision buffer."""

    def token_loss(
        self,
        inputs: TokenInputs,
        formula: Formula,
        constants: Constants,
        denominator: Denominator,
        loss: Tensor,
        slopes: Tensor | None,
        summary: Tensor,
    ) -> None:
        """`loss` is 0-d, or per token. Its gradient is `slopes` times the summary's scale."""

    def group_advantages(
        self, rewards: Tensor, groups: Groups, baseline: int, eps: float, out: Tensor
    ) -> None:
        """The one kernel that also takes fp64, since it always computes in that."""

    def gae(
        self, inputs: GaeInputs, gamma: float, lam: float, advantages: Tensor, returns: Tensor
    ) -> None: ...

    def whiten(self, values: Tensor, mask: Tensor | None, eps: float, out: Tensor) -> None:
        """`(x - mean) / sqrt(var + eps)` over the live tokens of a `[B, T]` operand."""

    def adpo_forward(
        self,
        inputs: TokenInputs,
        rewards: Tensor,
        groups: Groups,
        constants: AdpoConstants,
        group_count: Denominator,
        token_count: Denominator,
        loss: Tensor,
        row_slopes: Tensor,
        summary: Tensor,
    ) -> None:
        """The anchor is both `old` and `reference`.

        `row_slopes` is `[B, 2]`: the derivative of the group's loss in each of the row's
        log-probs, and the weight of its anchor KL.
        """

    def adpo_backward(
        self, inputs: TokenInputs, row_slopes: Tensor, summary: Tensor, grad: Tensor, out: Tensor
    ) -> None: ...

    def twin_td_loss(
        self,
        inputs: TdInputs,
        gamma: float,
        fixed_alpha: float,
        denominator: Denominator,
        loss: Tensor,
        slopes: Tensor | None,
        summary: Tensor,
    ) -> None:
        """`fixed_alpha` stands in for a missing `alpha`. The gradient is as in `token_loss`."""
