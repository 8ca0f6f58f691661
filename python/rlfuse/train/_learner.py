"""The GRPO learner: one on-policy AdamW step per batch of groups."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from rlfuse import active_backend, group_advantages, models
from rlfuse.rollout._checkpoint import load_model, load_tokenizer
from rlfuse.rollout._records import Group, Weights
from rlfuse.train._batches import Row, micro_batches
from rlfuse.train._config import TrainConfig
from rlfuse.train._records import Update


class GRPOLearner:
    def __init__(
        self, model_path: str, config: TrainConfig, *, temperature: float, device: str
    ) -> None:
        self._config = config
        self._temperature = temperature
        self._device = device
        self._tokenizer = load_tokenizer(model_path)
        self._model = load_model(model_path, device)
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        for parameter in self._parameters:
            # AdamW passes over a missing gradient, but a zero one still applies its momentum.
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer = torch.optim.AdamW(
            self._parameters, lr=config.lr, weight_decay=0.0, fused=True
        )

    def update(self, groups: Sequence[Group]) -> Update:
        rows = _rows(groups)
        tokens = sum(sum(row.trajectory.sampled) for row in rows)
        # With no advantage a row has no loss and no gradient. It only counts in the denominator.
        useful = [row for row in rows if row.advantage != 0]

        self._optimizer.zero_grad(set_to_none=False)
        loss, gap = torch.zeros(2, device=self._device)
        for batch in micro_batches(useful, self._config.micro_batch_tokens, self._device):
            result = models.policy_loss(
                self._model,
                batch.input_ids,
                None,
                batch.advantages,
                loss_mask=batch.loss_mask,
                groups=batch.groups,
                temperature=self._temperature,
                denominator=tokens,
            )
            torch.autograd.backward(result.loss)
            assert result.logprobs is not None
            loss = loss + result.loss.detach()
            gap = gap.maximum((result.logprobs - batch.sampler_logprobs).abs().max())

        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, self._config.max_grad_norm))
        if not math.isfinite(norm):
            raise ValueError(f"the gradient's norm is {norm}; try a lower train.lr")
        self._optimizer.step()
        return Update(
            loss=float(loss),
            grad_norm=norm,
            backend=active_backend(torch.device(self._device)),
            metrics={"logprob_gap": float(gap)} if useful else {},
        )

    def weights(self) -> Weights:
        return {name: p.detach().cpu().numpy() for name, p in self._model.named_parameters()}

    def save(self, folder: Path) -> None:
        generation = self._model.generation_config
        try:
            generation.validate(strict=True)
        except ValueError:
            # transformers loads sampling settings without do_sample, but refuses to save them.
            generation.do_sample = True
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)


def _rows(groups: Sequence[Group]) -> list[Row]:
    members = [(one, number) for number, group in enumerate(groups) for one in group.trajectories]
    rewards = torch.tensor([one.reward for one, _ in members], dtype=torch.float64)
    advantages = group_advantages(rewards, [number for _, number in members]).tolist()
    return [Row(*member, advantage) for member, advantage in zip(members, advantages, strict=True)]
