"""Losses on per-token log-probs and values."""

from torch import Tensor

from rlfuse.backends import TokenInputs
from rlfuse.ops import _custom_objective, _inputs, _token_loss
from rlfuse.ops._custom_objective import CustomObjective
from rlfuse.ops._inputs import Layout
from rlfuse.ops._objectives import PPO, Code, KLPenalty, Objective
from rlfuse.ops._results import Loss
from rlfuse.ops._token_loss import TokenLoss

DEFAULT_OBJECTIVE = PPO()


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    objective: Objective | CustomObjective = DEFAULT_OBJECTIVE,
    ref_logprobs: Tensor | None = None,
    kl: KLPenalty | None = None,
    token_weights: Tensor | None = None,
    reduction: str = "token-mean",
    denominator: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Loss:
    """`token_weights * objective + kl.coef * KL`, with its gradient and metrics, in one pass.

    Tensors are `[B, T]`, or `[N]` with `cu_seqlens`. `advantages` and `token_weights` may also be
    per sequence, as `[B, 1]` (or `[B]` when padded). `old_logprobs=None` means on-policy.
    `objective` is a built-in one, or a function from `Tokens` to per-token losses.

    `reduction` is `token-mean`, `seq-mean-token-mean`, `seq-mean-token-sum` or `none`. Pass the
    whole batch's count as `denominator`, and micro-batches' losses add up to the batch's.
    """
    layout = Layout("logprobs", _inputs.floats("logprobs", logprobs), mask, cu_seqlens)
    inputs = policy_inputs(layout, old_logprobs, advantages, ref_logprobs, kl, token_weights)
    call = _token_loss.describe(inputs, objective_code(objective), kl, reduction, denominator)
    loss, metrics = evaluate(call, objective)
    return Loss(loss=layout.restore(loss) if loss.dim() else loss, metrics=metrics)


def policy_inputs(
    layout: Layout,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    ref_logprobs: Tensor | None,
    kl: KLPenalty | None,
    token_weights: Tensor | None,
) -> TokenInputs:
    if kl is not None and ref_logprobs is None:
        raise ValueError("ref_logprobs must be given with a kl penalty, got None")
    reference = layout.optional("ref_logprobs", ref_logprobs)
    if token_weights is not None:
        token_weights = layout.per_token_or_sequence("token_weights", token_weights)
    return TokenInputs(
        layout.lead,
        layout.optional("old_logprobs", old_logprobs),
        layout.per_token_or_sequence("advantages", advantages),
        None if kl is None else reference,
        token_weights,
        layout.mask,
        layout.cu_seqlens,
    )


def objective_code(objective: object) -> Code:
    """For a custom objective, the kernel still supplies the penalty and the metrics."""
    if isinstance(objective, Objective):
        return objective._checked or objective._code()
    if isinstance(objective, type) or not callable(objective):
        raise TypeError(
            f"objective must be an instance such as PPO(), or a function, got {objective!r}"
        )
    return Code("kl_only")


def evaluate(
    call: TokenLoss, objective: Objective | CustomObjective
) -> tuple[Tensor, dict[str, Tensor]]:
    loss, metrics = _token_loss.evaluate(call)
    if not isinstance(objective, Objective):
        loss = loss + _custom_objective.evaluate(objective, call)
    if not call.formula.estimator:
        del metrics["kl"]
    return loss, metrics


def token_kl(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    estimator: str = "k3",
    max_value: float | None = None,
) -> Tensor:
    """A differentiable estimate of KL(policy || reference) per token. See `KLPenalty`."""
    layout = Layout("logprobs", _inputs.floats("logprobs", logprobs), mask, None)
    reference = layout.per_token("ref_logprobs", ref_logprobs)
    inputs = TokenInputs(layout.lead, None, None, reference, None, layout.mask, None)
    kl = KLPenalty(coef=1.0, estimator=estimator, max_value=max_value)
    call = _token_loss.describe(inputs, Code("kl_only"), kl, "none", None)
    return layout.restore(_token_loss.evaluate(call)[0])


def value_loss(
    values: Tensor,
    returns: Tensor,
    mask: Tensor | None = None,
    *,
    old_values: Tensor | None = None,
    clip: float | None = None,
    reduction: str = "token-mean",
    denominator: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Loss:
    """Half of `max((v - R)^2, (clip(v, v_old - clip, v_old + clip) - R)^2)`."""
    layout = Layout("values", _inputs.floats("values", values), mask, cu_seqlens)
    code = Code("value_error", (_inputs.bound("clip", clip, least=0),))
    if clip is not None and old_values is None:
        raise ValueError("old_values must be given with a clip, got None")
    old, target = layout.optional("old_values", old_values), layout.per_token("returns", returns)
    inputs = TokenInputs(layout.lead, old, target, None, None, layout.mask, layout.cu_seqlens)
    call = _token_loss.describe(inputs, code, None, reduction, denominator)
    loss, metrics = _token_loss.evaluate(call)
    return Loss(
        loss=layout.restore(loss) if loss.dim() else loss,
        metrics={key: metrics[key] for key in ("live_tokens", "live_sequences", "clip_fraction")},
    )
