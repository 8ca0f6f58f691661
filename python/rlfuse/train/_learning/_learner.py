"""The learner: one on-policy AdamW step per batch of groups."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from rlfuse import active_backend, models
from rlfuse.rollout._checkpoint import load_model, load_tokenizer
from rlfuse.rollout._records import Group, Weights
from rlfuse.train._language._config import Config
from rlfuse.train._learning._algorithms import make_algorithm
from rlfuse.train._learning._batches import Row, micro_batches
from rlfuse.train._records import State, Update


class PolicyLearner:
    def __init__(self, config: Config, *, device: str) -> None:
        self._config = config.train
        self._temperature = config.rollout.temperature
        self._device = device
        self._tokenizer = load_tokenizer(config.model.path)
        self._model = load_model(config.model.path, device)
        self._algorithm = make_algorithm(config.algorithm, self._model)
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        for parameter in self._parameters:
            # AdamW passes over a missing gradient, but a zero one still applies its momentum.
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer = torch.optim.AdamW(
            self._parameters, lr=config.train.lr, weight_decay=0.0, fused=True
        )

    def update(self, groups: Sequence[Group]) -> Update:
        rows = [
            Row(segment, one.reward, number)
            for number, group in enumerate(groups)
            for one in group.trajectories
            for segment in one.segments
        ]
        credit = self._algorithm.credit(rows, self._score)
        # With no advantage a row has no gradient. It only counts in the denominator.
        pairs = zip(rows, credit.advantages, strict=True)
        useful = [
            replace(row, advantages=advantages) for row, advantages in pairs if any(advantages)
        ]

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
                denominator=credit.denominator,
            )
            torch.autograd.backward(result.loss)
            assert result.logprobs is not None
            loss = loss + result.loss.detach()
            gap = gap.maximum((result.logprobs - batch.sampler_logprobs).abs().max())

        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, self._config.max_grad_norm))
        if not math.isfinite(norm):
            raise ValueError(f"the gradient's norm is {norm}; try a lower train.lr")
        self._optimizer.step()
        metrics = {**credit.metrics, **self._algorithm.after_step(credit)}
        return Update(
            loss=float(loss) if credit.loss is None else credit.loss,
            grad_norm=norm,
            backend=active_backend(torch.device(self._device)),
            metrics=metrics | ({"logprob_gap": float(gap)} if useful else {}),
        )

    @torch.no_grad()
    def _score(self, rows: Sequence[Row]) -> torch.Tensor:
        parts = []
        for batch in micro_batches(rows, self._config.micro_batch_tokens, self._device):
            scores = models.score(
                self._model,
                batch.input_ids,
                loss_mask=batch.loss_mask,
                groups=batch.groups,
                temperature=self._temperature,
            )
            parts += [row[:n] for row, n in zip(scores.logprobs.cpu(), batch.lengths, strict=True)]
        return torch.cat(parts)

    def weights(self) -> Weights:
        return {name: p.detach().cpu().numpy() for name, p in self._model.named_parameters()}

    def sleep(self) -> None:
        torch.cuda.empty_cache()

    def state_dict(self) -> State:
        return {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])

    def save(self, folder: Path) -> None:
        generation = self._model.generation_config
        try:
            generation.validate(strict=True)
        except ValueError:
            # transformers loads sampling settings without do_sample, but refuses to save them.
            generation.do_sample = True
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
