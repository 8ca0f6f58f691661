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
from rlfuse.integrations._loss_types import BY_GLOBAL_TOKENS, CLIPPED, LossType
from rlfuse.integrations._masked import row_mean
from rlfuse.integrations.trl import _advantages
from rlfuse.integrations.trl._batch import Batch
from rlfuse.integrations.trl._correction import sampler_ratio
from rlfuse.integrations.trl._metrics import Tally
from rlfuse.integrations.trl._obstacles import SCORING, head_obstacle, is_overridden, loss_obstacle
from rlfuse.ops import _checks

_REWARDS = "_calculate_rewards"


class GRPOTrainer(trl.GRPOTrainer):
    """Takes what `trl.GRPOTrainer` takes, and logs what it logs.

    `sample_below` samples the head's gradient, as in `rlfuse.linear_logprobs`. An option or an
    override that can't be fused runs TRL's own code, with one warning.
    """

    def __init__(self, *args: Any, sample_below: float | None = None, **kwargs: Any) -> None:
        if sample_below is not None:
            sample_below = _checks.number("sample_below", sample_below, above=0, most=1)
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
        advantages = _advantages.advantages(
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
            batch = Batch(input_ids[part], attention_mask[part], live[part], own_sets)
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
        if reason := loss_obstacle(self, inputs):
            self._say_once(f"rlfuse can't fuse {reason}, so TRL's own loss runs on rlfuse's head")
            return super()._compute_loss(model, inputs)

        batch, kind = Batch.from_inputs(inputs), self._describe_loss()
        live, tally = batch.live, Tally(batch.live)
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
                correction = sampler_ratio(self, base, inputs, live, tally)
                options.update(kind.objective(live, correction, on_policy=old is None))
                out = ops.policy_loss(scores.logprobs, old, advantages, live, **options)
            else:
                if corrected and old is not None:
                    correction = sampler_ratio(self, old, inputs, live, tally)
                options.update(kind.objective(live, correction, on_policy=old is None))
                out = batch.policy_loss(
                    model, old, advantages, self.temperature, sample_below=threshold, **options
                )
                assert out.logprobs is not None
                logprobs, entropy = out.logprobs, out.entropy

        assert entropy is not None
        if self.beta:
            tally.mean("kl", out.metrics["kl"].expand(live.shape))
        tally.mean("entropy", entropy)
        log_ratio = logprobs - (logprobs if old is None else old)
        _tally_objective(tally, kind, log_ratio, advantages, live, correction)
        self._record(tally.read(self.accelerator))
        return out.loss

    def _scoring_obstacle(self, inputs: dict[str, Any]) -> str | None:
        if is_overridden(self, SCORING, beneath=True):
            return f"an override of {SCORING}"
        return head_obstacle(self, inputs)

    def _threshold(self, batch: Batch) -> float | None:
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


def _tally_objective(
    tally: Tally,
    kind: LossType,
    log_ratio: Tensor,
    advantages: Tensor,
    live: Tensor,
    correction: Tensor | None,
) -> None:
    ratio = kind.ratio(log_ratio, live)
    if kind.name == "vespo":
        tally.mean("vespo/phi_seq_mean", kind.vespo_weight(log_ratio, advantages, live, correction))
    elif kind.name == "cispo":
        tally.mean("cispo_clip_ratio", kind.clipped(ratio, advantages)[1])
    elif kind.name in CLIPPED:
        capped = ratio if kind.delta is None else ratio.clamp(max=kind.delta)
        low, high = kind.clipped(capped, advantages)
        for side, clipped in (("low", low), ("high", high), ("region", low | high)):
            tally.mean(f"clip_ratio/{side}_mean", clipped)
        rows = live.any(1, keepdim=True) if low.shape[1] > 1 else None
        tally.extreme("clip_ratio/low_min", row_mean(low, live), -1, rows)
        tally.extreme("clip_ratio/high_max", row_mean(high, live), 1, rows)
