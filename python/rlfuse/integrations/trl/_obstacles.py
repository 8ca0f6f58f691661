"""What keeps each of the drop-in's savings from applying. Each function gives a reason, or None."""

from typing import Any

import trl

from rlfuse.integrations.trl._batch import Inputs
from rlfuse.integrations.trl._host import SCORING
from rlfuse.integrations.trl._patch import check_head
from rlfuse.models import causal_lm, output_layer, sharing_obstacle

_ROUTER = "the router's auxiliary loss"


def summary(trainer: Any) -> str:
    """One line: what is accelerated, what is not, and why."""
    reasons = {
        "the head": to_head(trainer, {}),
        "the loss": to_loss(trainer, {}),
        "shared prompts": to_sharing(trainer),
        "groups kept together": to_regrouping(trainer, {}),
        "no backward for rows without an advantage": to_skipping(trainer, {}),
    }
    on = [name for name, reason in reasons.items() if reason is None]
    off = [f"{name} ({reason})" for name, reason in reasons.items() if reason]
    line = f"rlfuse accelerates: {', '.join(on) or 'nothing'}."
    if (reason := to_forward(trainer, {})) and "the head" in on:
        line += f" The head runs in TRL's forward ({reason})."
    return f"{line} Not accelerated: {'; '.join(off)}." if off else line


def override(trainer: Any, name: str, *, beneath: bool = False) -> str | None:
    """Users' code that defines a method: anywhere, or only where ours calls it by `super()`."""
    classes = type(trainer).__mro__
    ours = [i for i, cls in enumerate(classes) if cls.__module__.startswith("rlfuse.")]
    theirs = classes[ours[-1] if beneath else 0 : classes.index(trl.GRPOTrainer)]
    own = any(name in vars(cls) for cls in theirs if not cls.__module__.startswith("rlfuse."))
    return f"an override of {name}" if own or (not beneath and name in vars(trainer)) else None


def to_forward(trainer: Any, inputs: Inputs) -> str | None:
    """To our calling the model. TRL's forward then calls it, and our head."""
    parallelism = trainer.args.parallelism_config
    adapter = getattr(trainer.model, "active_peft_config", None)
    obstacles = {
        _ROUTER: trainer.aux_loss_enabled,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "tensor parallelism": parallelism is not None and parallelism.tp_enabled,
        "a prompt-learning adapter": adapter is not None and adapter.is_prompt_learning,
    }
    reason = override(trainer, SCORING, beneath=True) or _multimodal(trainer, inputs)
    if reason := reason or _first(obstacles):
        return reason
    try:
        output_layer(causal_lm(trainer.model))
    except (TypeError, ValueError):
        return "this model's head"
    return None


def to_head(trainer: Any, inputs: Inputs) -> str | None:
    try:
        if to_forward(trainer, inputs):
            check_head()
    except ImportError as moved:
        return str(moved)
    return None


def to_loss(trainer: Any, inputs: Inputs) -> str | None:
    """TRL's loss then runs on our head's log-probs."""
    reason = override(trainer, "_compute_loss", beneath=True) or _first(
        {
            "off_policy_mask_threshold": trainer.off_policy_mask_threshold is not None,
            "use_adaptive_entropy": trainer.use_adaptive_entropy,
        }
    )
    if reason or trainer._objective is not None:
        return reason
    vespo = trainer.loss_type == "vespo"
    per_token = bool(inputs) and inputs["advantages"].ndim == 2
    if per_token and (vespo or trainer.importance_sampling_level == "sequence"):
        return "per-token advantages with a sequence's ratio"
    return override(trainer, "get_gamma_weights") if vespo else None


def to_sharing(trainer: Any) -> str | None:
    return (
        override(trainer, SCORING, beneath=True)
        or _multimodal(trainer, {})
        or sharing_obstacle(trainer.model, causal_lm(trainer.model))
    )


def to_skipping(trainer: Any, inputs: Inputs) -> str | None:
    """To leaving the rows whose advantages are 0 out of backward."""
    if reason := _to_moving_rows(trainer, inputs):
        return reason
    objective, on_policy = trainer._objective, inputs.get("old_per_token_logps") is None
    if objective is not None and not objective.needs_advantage(on_policy=on_policy):
        return "the objective's pull towards the old policy"
    return "the KL penalty" if trainer.beta else None


def to_regrouping(trainer: Any, inputs: Inputs) -> str | None:
    """To moving rows between a step's micro-batches. Unshared, TRL's order by length is better."""
    return (
        _to_moving_rows(trainer, inputs)
        or _first({"loss_type='bnpo'": trainer.loss_type == "bnpo"})
        # These may edit a micro-batch as it comes, weigh it, or run it twice.
        or override(trainer, "training_step")
        or override(trainer, "_prepare_inputs")
        or override(trainer, "compute_loss")
        or override(trainer, "_compute_loss")
        or _first({"prompts aren't shared": bool(to_sharing(trainer))})
    )


def _to_moving_rows(trainer: Any, inputs: Inputs) -> str | None:
    """Whatever may make one row's gradient depend on the other rows of its micro-batch."""
    obstacles = {
        _ROUTER: trainer.aux_loss_enabled,
        "entropy_coef": trainer._entropy_bonus_enabled,
        "top_entropy_quantile": trainer.top_entropy_quantile < 1,
        "a custom objective": trainer._has_own_objective,
    }
    return (
        to_loss(trainer, inputs)
        or override(trainer, SCORING)
        or _multimodal(trainer, inputs)
        or _first(obstacles)
    )


def _multimodal(trainer: Any, inputs: Inputs) -> str | None:
    names = ("pixel_values", "token_type_ids", "mm_token_type_ids")
    given = {name: inputs.get(name) is not None for name in names}
    return _first({"a multimodal processor": trainer._is_vlm, **given})


def _first(obstacles: dict[str, bool]) -> str | None:
    return next((reason for reason, present in obstacles.items() if present), None)
