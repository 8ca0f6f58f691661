"""Why a call has to run TRL's own code, if it does."""

from typing import Any

import trl

from rlfuse.models import causal_lm, output_layer

_EXTRA_INPUTS = ("pixel_values", "token_type_ids", "mm_token_type_ids")


SCORING = "_get_per_token_logps_and_entropies"


def is_overridden(trainer: Any, name: str, *, beneath: bool = False) -> bool:
    """Whether users' code defines a method: anywhere, or only where ours calls it by `super()`."""
    classes = type(trainer).__mro__
    ours = [i for i, cls in enumerate(classes) if cls.__module__.startswith("rlfuse.")]
    theirs = classes[ours[-1] if beneath else 0 : classes.index(trl.GRPOTrainer)]
    own = any(name in vars(cls) for cls in theirs if not cls.__module__.startswith("rlfuse."))
    return own or (not beneath and name in vars(trainer))


def head_obstacle(trainer: Any, inputs: dict[str, Any]) -> str | None:
    """What keeps our head from scoring the tokens. TRL's head and loss then run."""
    parallelism = trainer.args.parallelism_config
    adapter = getattr(trainer.model, "active_peft_config", None)
    obstacles = {
        "a multimodal processor": trainer._is_vlm,
        "the router's auxiliary loss (router_aux_loss_coef)": trainer.aux_loss_enabled,
        "cast_lm_head_to_fp32": trainer.args.cast_lm_head_to_fp32,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "tensor parallelism": parallelism is not None and parallelism.tp_enabled,
        "a prompt-learning adapter": adapter is not None and adapter.is_prompt_learning,
        **{name: inputs.get(name) is not None for name in _EXTRA_INPUTS},
    }
    if reason := _first(obstacles):
        return reason
    try:
        output_layer(causal_lm(trainer.model))
    except (TypeError, ValueError):
        return "this model's head"
    return None


def loss_obstacle(trainer: Any, inputs: dict[str, Any]) -> str | None:
    """What keeps our loss from running. TRL's loss then runs on our head's log-probs."""
    per_token = inputs["advantages"].squeeze(-1).ndim == 2
    by_sequence = trainer.importance_sampling_level == "sequence" or trainer.loss_type == "vespo"
    return _first(
        {
            f"an override of {SCORING}": is_overridden(trainer, SCORING),
            "an override of _compute_loss": is_overridden(trainer, "_compute_loss", beneath=True),
            "an override of get_gamma_weights": (
                trainer.loss_type == "vespo" and is_overridden(trainer, "get_gamma_weights")
            ),
            "top_entropy_quantile": trainer.top_entropy_quantile < 1,
            "off_policy_mask_threshold": trainer.off_policy_mask_threshold is not None,
            "use_adaptive_entropy": trainer.use_adaptive_entropy,
            "entropy_coef": trainer.entropy_coef != 0,
            "per-token advantages with a sequence's ratio": per_token and by_sequence,
        }
    )


def _first(obstacles: dict[str, bool]) -> str | None:
    return next((reason for reason, present in obstacles.items() if present), None)
