"""The policy: its scores, its gradient and its weights for others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlfuse import models
from rlfuse.config import LanguageConfig
from rlfuse.rollout import load_tokenizer
from rlfuse.train._learning._batches import Batch, MicroBatch
from rlfuse.train._learning._lora import merged_weights, plain_state
from rlfuse.train._learning._network import Network
from rlfuse.train._learning._ranks import Ranks
from rlfuse.train._learning._terms import Scores, Terms


class Policy(Network):
    def __init__(self, config: LanguageConfig, ranks: Ranks) -> None:
        self._tokenizer = load_tokenizer(config.model.path)
        self._temperature = config.rollout.temperature
        self._sample_below = config.train.sample_below
        self._adapted = config.model.lora_rank > 0
        super().__init__(config, ranks, config.train.lr)

    @torch.no_grad()
    def score(self, batch: Batch) -> Scores:
        return Scores(*self.run(batch, lambda micro: (None, self._scores(micro)), 2))

    def backward(self, batch: Batch, terms: Terms) -> Scores:
        """Add the gradient of `terms`, and return the scores that it was taken at."""
        if terms.couples_tokens() and batch.has_split_trajectory():
            return self._backward_in_two_passes(batch, terms)

        def one_pass(micro: MicroBatch) -> tuple[Tensor, Sequence[Any]]:
            options = self._inputs(micro, self._sample_below) | terms.arguments(micro.take)
            result = models.policy_loss(self.model, entropy_coef=terms.entropy_coef, **options)
            return result.loss, (result.logprobs, result.entropy)

        return Scores(*self.run(batch, one_pass, 2))

    def _backward_in_two_passes(self, batch: Batch, terms: Terms) -> Scores:
        """A trajectory's segments need not fit in one micro-batch, yet its loss needs them all.

        So take the loss's slopes at the whole batch's scores, and carry them through the model.
        """
        scores = self.score(batch)
        leaves = Scores(*(x.clone().requires_grad_() for x in scores))
        loss = terms.evaluate(batch, leaves).loss
        slopes = torch.autograd.grad(loss, leaves, materialize_grads=True)

        def one_pass(micro: MicroBatch) -> tuple[Tensor, Sequence[Tensor]]:
            pairs = zip(self._scores(micro, self._sample_below), slopes, strict=True)
            return torch.stack([(x * micro.take(slope)).sum() for x, slope in pairs]).sum(), ()

        self.run(batch, one_pass, 0)
        return scores

    def _scores(self, micro: MicroBatch, sample_below: float | None = None) -> Scores:
        result = models.score(self.model, entropy=True, **self._inputs(micro, sample_below))
        assert result.entropy is not None
        return Scores(result.logprobs, result.entropy)

    def _inputs(self, micro: MicroBatch, sample_below: float | None) -> dict[str, Any]:
        return {
            "input_ids": micro.input_ids,
            "loss_mask": micro.loss_mask,
            "groups": micro.groups,
            "temperature": self._temperature,
            "sample_below": sample_below,
            "support": micro.support(),
        }

    def changed_weights(self) -> dict[str, Tensor]:
        """Return on rank 0 all that training changes, as the plain model's parameters."""
        if self._adapted:
            return self._ranks.gather(merged_weights(self.model, self._ranks.whole), copy=False)
        return self._ranks.gather(self.model.named_parameters(), copy=False)

    def save(self, folder: Path) -> None:
        state = self._ranks.gather(plain_state(self.model, self._ranks.whole), copy=False)
        if self._ranks.rank != 0:
            return
        generation = self.model.generation_config
        try:
            generation.validate(strict=True)
        except ValueError:
            # transformers loads sampling settings without do_sample, but refuses to save them.
            generation.do_sample = True
        self.model.save_pretrained(folder, state_dict=state)
        self._tokenizer.save_pretrained(folder)
