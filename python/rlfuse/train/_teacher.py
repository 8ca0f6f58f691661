"""Distillation's frozen model: its log-probs of sampled tokens, or the exact divergence from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from rlfuse import models, ops
from rlfuse.config import LanguageConfig
from rlfuse.models import OutputHead
from rlfuse.ops import IndexedHidden
from rlfuse.rollout import choose_attention
from rlfuse.train._batches import MicroBatch
from rlfuse.train._ranks import Ranks

DIVERGENCE = "distill/divergence"


@contextmanager
def naming_teacher() -> Iterator[None]:
    """The loaders' errors name the policy's key."""
    try:
        yield
    except ValueError as error:
        cause = str(error).removeprefix("model.path: ")
        raise ValueError(f"algorithm.teacher: {cause}") from error


class Teacher:
    def __init__(self, config: LanguageConfig, ranks: Ranks, vocabulary: int) -> None:
        """`vocabulary` is the student's. Any further rows of the teacher's head are padding."""
        model, path = config.model, str(config.algorithm.teacher)
        long_rope = model.long_rope is not False
        with naming_teacher(), ranks.loading(path, model.dtype, long_rope) as self.model:
            choose_attention(self.model, model, str(ranks.device))
            self.model.requires_grad_(False)
            self.model.config.get_text_config().output_router_logits = False
            self._sharded = ranks.place(self.model, models.layers(self.model), model)
        self._vocabulary, self.temperature = vocabulary, config.rollout.temperature

    def logprobs(self, micro: MicroBatch) -> Tensor:
        hidden, head = self.before_logits(micro)
        options = {"temperature": self.temperature, "support": micro.support(), **head.options}
        tokens = micro.input_ids, micro.loss_mask
        return ops.linear_logprobs(hidden, head.weight, *tokens, **options).logprobs

    @torch.no_grad()
    def before_logits(self, micro: MicroBatch) -> tuple[IndexedHidden, OutputHead]:
        seen: list[tuple[IndexedHidden, OutputHead]] = []

        def keep(rows: Tensor) -> Tensor:
            """FSDP2 frees what it has gathered when the forward call ends."""
            return rows[: self._vocabulary].to(copy=self._sharded)

        def op(hidden: IndexedHidden, head: OutputHead, _: Tensor) -> ops.Loss:
            bias = None if head.bias is None else keep(head.bias)
            seen[:] = [(hidden, replace(head, weight=keep(head.weight), bias=bias))]
            return ops.Loss(loss=hidden.table.new_zeros(()), metrics={})

        micro.through(self.model, op)
        return seen.pop()


class Divergence:
    """The exact divergence from a teacher, as a term of one optimizer step's loss."""

    def __init__(self, teacher: Teacher, weights: Tensor, beta: float, ranks: Ranks) -> None:
        """`weights`, `[N]`, say how much of each token's divergence is in the loss."""
        self._teacher, self._weights, self._beta = teacher, weights, beta
        self.sums = torch.zeros(2, device=ranks.device)  # so far, with those weights and without

    def added_to(
        self, op: Callable[..., ops.Loss], student: nn.Module, micro: MicroBatch
    ) -> ops.Loss:
        """Return `op`'s result with this term in its loss, from one pass of the student."""
        states, theirs = self._teacher.before_logits(micro)

        def both(hidden: IndexedHidden, head: OutputHead, live: Tensor) -> ops.Loss:
            own = ops.linear_distill_loss(
                hidden.live_rows(live)[None],
                head.weight,
                states.live_rows(live)[None],
                theirs.weight,
                beta=self._beta,
                temperature=self._teacher.temperature,
                token_weights=micro.take_live(self._weights)[None],
                reduction="sum",
                **head.options,
                **{f"teacher_{name}": value for name, value in theirs.options.items()},
            )
            sums = torch.stack([own.loss.detach(), own.metrics["divergence"] * live.sum()])
            other = op(hidden, head, live)
            return replace(other, loss=other.loss + own.loss, metrics={DIVERGENCE: sums})

        result = micro.through(student, both)  # which may call it twice
        self.sums += result.metrics[DIVERGENCE]
        return result
