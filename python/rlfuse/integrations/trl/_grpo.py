"""TRL's trainer, with its head, loss and advantages replaced by ours."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import trl
from torch import Tensor, nn

from rlfuse import ops
from rlfuse.integrations._loss_types import BY_GLOBAL_TOKENS, LossType
from rlfuse.integrations.trl._batch import Completions
from rlfuse.integrations.trl._metrics import RankMetrics, add_objective_metrics, sampler_ratio
from rlfuse.models import causal_lm, output_layer

_REWARDS = "_calculate_rewards"
_EPS = 1e-4
_EXTRA_INPUTS = ("pixel_values", "token_type_ids", "mm_token_type_ids")


SCORING = "_get_per_token_logps_and_entropies"


class GRPOTrainer(trl.GRPOTrainer):
    """Takes what `trl.GRPOTrainer` takes, and logs what it logs.

    `sample_below` samples the head's gradient, as in `rlfuse.linear_logprobs`. An option or an
    override that can't be fused runs TRL's own code, with one warning.
    """

    def __init__(self, *args: Any, sample_below: float | None = None, **kwargs: Any) -> None:
        if sample_below is not None:
            sample_below = ops.check_sample_below(sample_below)
        self._sample_below = sample_below
        super().__init__(*args, **kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        with self._keeping_rewards():
            batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        if is_overridden(self, "_generate_and_score_completions", beneath=True):
            self._say_once(
                "rlfuse can't fuse an override of _generate_and_score_completions, so it leaves "
                "the advantages as they are"
            )
            return batch
        advantages = _advantages(
            self._all_rewards,
            self.reward_weights,
            self._group_size,
            self.multi_objective_aggregation,
            self.scale_rewards,
        )
        return {**batch, "advantages": self._own_rows(advantages)}

    @contextlib.contextmanager
    def _keeping_rewards(self) -> Iterator[None]:
        """Keeps what TRL is handed. A method of ours would see it before a subclass changed it."""
        calculate: Callable[..., Tensor] = getattr(self, _REWARDS)
        own = vars(self).get(_REWARDS)

        def keep(*args: Any, **kwargs: Any) -> Tensor:
            self._all_rewards = calculate(*args, **kwargs)
            return self._all_rewards

        setattr(self, _REWARDS, keep)
        try:
            yield
        finally:
            delattr(self, _REWARDS) if own is None else setattr(self, _REWARDS, own)

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extra: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if reason := self._scoring_obstacle(extra):
            unused = "" if self._sample_below is None else ", and sample_below is unused"
            self._say_once(f"rlfuse can't fuse {reason}, so TRL's own head and loss run{unused}")
            rows = model, input_ids, attention_mask, logits_to_keep
            return super()._get_per_token_logps_and_entropies(
                *rows, batch_size, compute_entropy, compute_aux_loss, **extra
            )
        size, logprobs, entropies = batch_size or len(input_ids), [], []
        live, sets = attention_mask[:, -logits_to_keep:] != 0, extra.get("sampling_mask")
        for start in range(0, len(input_ids), size):
            part = slice(start, start + size)
            own_sets = None if sets is None else sets[part]
            batch = Completions(input_ids[part], attention_mask[part], live[part], own_sets)
            threshold = self._threshold(batch)
            with self.accelerator.autocast():
                scores = batch.score(model, self.temperature, compute_entropy, threshold)
            logprobs.append(scores.logprobs)
            if scores.entropy is not None:
                entropies.append(scores.entropy)
        return torch.cat(logprobs), torch.cat(entropies) if entropies else None, None

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if self._scoring_obstacle(inputs):
            return super()._compute_loss(model, inputs)
        if reason := _loss_obstacle(self, inputs):
            self._say_once(f"rlfuse can't fuse {reason}, so TRL's own loss runs on rlfuse's head")
            return super()._compute_loss(model, inputs)

        batch, kind = Completions.from_inputs(inputs), self._describe_loss()
        live, metrics = batch.live, RankMetrics(batch.live)
        advantages = inputs["advantages"].reshape(len(live), -1)
        old = inputs.get("old_per_token_logps")
        options = self._reduction_and_penalty(kind, inputs, live)
        corrected = self.use_vllm and self.vllm_importance_sampling_correction
        correction, threshold = None, self._threshold(batch)
        with self.accelerator.autocast():
            if corrected and (old is None or kind.name == "vespo"):
                # The weights need this pass's log-probs, so the loss comes after the head.
                scores = batch.score(model, self.temperature, entropy=True, sample_below=threshold)
                logprobs, entropy = scores.logprobs.detach(), scores.entropy
                base = logprobs if old is None else old
                correction = sampler_ratio(self, base, inputs, live, metrics)
                options.update(kind.objective(live, correction, on_policy=old is None))
                out = ops.policy_loss(scores.logprobs, old, advantages, live, **options)
            else:
                if corrected and old is not None:
                    correction = sampler_ratio(self, old, inputs, live, metrics)
                options.update(kind.objective(live, correction, on_policy=old is None))
                out = batch.policy_loss(
                    model, old, advantages, self.temperature, sample_below=threshold, **options
                )
                assert out.logprobs is not None
                logprobs, entropy = out.logprobs, out.entropy

        assert entropy is not None
        if self.beta:
            metrics.mean("kl", out.metrics["kl"].expand(live.shape))
        metrics.mean("entropy", entropy)
        log_ratio = logprobs - (logprobs if old is None else old)
        add_objective_metrics(metrics, kind, log_ratio, advantages, live, correction)
        self._record(metrics.read(self.accelerator))
        return out.loss

    def _scoring_obstacle(self, inputs: dict[str, Any]) -> str | None:
        if is_overridden(self, SCORING, beneath=True):
            return f"an override of {SCORING}"
        return head_obstacle(self, inputs)

    def _threshold(self, batch: Completions) -> float | None:
        """Under a sampling mask, only an entropy bonus has a dense gradient to sample."""
        dense = batch.sampling_mask is None or self._entropy_bonus_enabled
        return self._sample_below if dense and torch.is_grad_enabled() else None

    def _describe_loss(self) -> LossType:
        args = self.args
        return LossType(
            name=self.loss_type,
            level=self.importance_sampling_level,
            epsilon_low=self.epsilon_low,
            epsilon_high=self.epsilon_high,
            delta=args.delta,
            max_completion_length=self.max_completion_length,
            sapo_temperatures=(args.sapo_temperature_pos, args.sapo_temperature_neg),
            vespo_k=(args.vespo_k_pos, args.vespo_k_neg),
            vespo_lambda=(args.vespo_lambda_pos, args.vespo_lambda_neg),
            vespo_drops_rejected=True,
        )

    def _reduction_and_penalty(
        self, kind: LossType, inputs: dict[str, Any], live: Tensor
    ) -> dict[str, Any]:
        tokens = None
        if kind.name in BY_GLOBAL_TOKENS:
            # The count is of a whole generation, which may feed several optimizer steps.
            shares = self.args.steps_per_generation if self.model.training else 1
            tokens = inputs["num_items_in_batch"] / (shares * self.accelerator.num_processes)
        reduction, denominator = kind.reduction(live, tokens)
        options = {"reduction": reduction, "denominator": denominator * self._micro_batches}
        if not self.beta:
            return options
        kl = ops.KLPenalty(coef=self.beta, ratio_weighted=self.args.use_bias_correction_kl)
        return {**options, "kl": kl, "ref_logprobs": inputs["ref_per_token_logps"]}

    @property
    def _micro_batches(self) -> int:
        return self.current_gradient_accumulation_steps if self.model.training else 1

    @property
    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _own_rows(self, all_ranks: Tensor) -> Tensor:
        return all_ranks.chunk(self.accelerator.num_processes)[self.accelerator.process_index]

    def _record(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics["train" if self.model.training else "eval"][name].append(value)

    @functools.cached_property
    def _said(self) -> set[str]:
        return set()

    def _say_once(self, message: str) -> None:
        if message not in self._said and self.accelerator.is_main_process:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)


def weighted_sum(per_function: Tensor, weights: Tensor) -> Tensor:
    """`[B, functions]` to `[B]`. A row that no function scored stays NaN."""
    total = (per_function * weights.to(per_function.device)).nansum(1)
    return total.masked_fill(per_function.isnan().all(1), torch.nan)


def _advantages(
    per_function: Tensor, weights: Tensor, size: int, aggregation: str, scale: str
) -> Tensor:
    """TRL's advantages from our op, which gives equal rewards exactly 0."""
    if aggregation == "normalize_then_sum":
        columns = [
            ops.group_advantages(column, size, eps=_EPS) for column in per_function.unbind(1)
        ]
        normalized = torch.stack(columns, 1).masked_fill(per_function.isnan(), torch.nan)
        return ops.group_advantages(weighted_sum(normalized, weights), len(normalized), eps=_EPS)
    rewards = weighted_sum(per_function, weights)
    if scale == "group":
        return ops.group_advantages(rewards, size, eps=_EPS)
    centred = ops.group_advantages(rewards, size, estimator="dr_grpo")
    if scale == "none":
        return centred
    spread = ops.group_advantages(rewards, len(rewards), estimator="dr_grpo").square().sum()
    return centred / ((spread / (rewards.isfinite().sum() - 1).clamp(min=1)).sqrt() + _EPS)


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


def _loss_obstacle(trainer: Any, inputs: dict[str, Any]) -> str | None:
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
