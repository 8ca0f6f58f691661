"""The options of `ADPOTrainer`."""

import dataclasses
from dataclasses import dataclass

import trl

from rlfuse.models import EMA_ALPHA, KL_THRESHOLD, check_anchor
from rlfuse.ops import ADPO

# GRPO's loss reads these and ADPO's doesn't.
_GRPO_ONLY = (
    "beta",
    "delta",
    "entropy_coef",
    "epsilon",
    "importance_sampling_level",
    "loss_type",
    "multi_objective_aggregation",
    "off_policy_mask_threshold",
    "sapo_",
    "scale_rewards",
    "top_entropy_quantile",
    "use_adaptive_entropy",
    "use_bias_correction_kl",
    "vespo_",
    "vllm_importance_sampling_",
)


@dataclass
class ADPOConfig(trl.GRPOConfig):
    """`GRPOConfig`, less its loss's options, plus those of `rlfuse.ADPO` and of the anchor.

    `anchor_update_mode` is `on_policy` (the policy that sampled the batch), `fixed` (the first
    policy), `ema` (a moving average that keeps `ema_alpha` of itself each step) or `kl_triggered`
    (a copy, renewed when ten steps' mean `adpo/anchor_kl` passes `kl_threshold`).
    """

    tau: float = ADPO.tau
    beta_reward: float = ADPO.beta_reward
    use_adaptive_tau: bool = ADPO.use_adaptive_tau
    adaptive_tau_alpha: float = ADPO.adaptive_tau_alpha
    adaptive_tau_min: float = ADPO.adaptive_tau_min
    beta_anchor_kl: float = ADPO.beta_anchor_kl
    drop_all_failed_prompts: bool = ADPO.drop_all_failed_prompts
    length_normalize: bool = ADPO.length_normalize
    anchor_update_mode: str = "on_policy"
    ema_alpha: float = EMA_ALPHA
    kl_threshold: float = KL_THRESHOLD
    # The gradient is found in one pass and applied in another, so the two must agree.
    disable_dropout: bool = True
    vllm_importance_sampling_correction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objective()
        check_anchor(self.anchor_update_mode, self.ema_alpha, self.kl_threshold)
        for field in dataclasses.fields(ADPOConfig):
            ours = hasattr(ADPO, field.name)
            value = getattr(self, field.name)
            if field.name.startswith(_GRPO_ONLY) and not ours and value != field.default:
                raise ValueError(f"{field.name}={value!r} is an option of GRPO's loss, not ADPO's")
        if self.steps_per_generation != self.gradient_accumulation_steps:
            raise ValueError(
                "ADPO needs whole groups in each optimizer step, so steps_per_generation must "
                f"equal gradient_accumulation_steps ({self.gradient_accumulation_steps}), got "
                f"{self.steps_per_generation}. To reuse a generation, set num_iterations."
            )

    def _objective(self) -> ADPO:
        return ADPO(**{field.name: getattr(self, field.name) for field in dataclasses.fields(ADPO)})
