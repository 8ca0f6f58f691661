"""A model in training: this rank's share of it, and its passes over a batch."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlfuse import models, ops
from rlfuse.config import LanguageConfig
from rlfuse.models import checkpoint_layers, layers
from rlfuse.ops import CustomObjective, Objective
from rlfuse.rollout import choose_attention, load_model, load_tokenizer, save_model
from rlfuse.train._batches import Batch, MicroBatch, micro_batch_rows
from rlfuse.train._job import State
from rlfuse.train._lora import add_adapters, merged_weights, plain_state
from rlfuse.train._optimizer import Optimizer
from rlfuse.train._ranks import Ranks


class PolicyScores(NamedTuple):
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]


@dataclass(frozen=True, kw_only=True)
class LossTerms:
    """The loss of one optimizer step, as the arguments of `rlfuse.policy_loss`.

    Tensors are `[N]`, and a sequence is a whole trajectory.
    """

    advantages: Tensor
    old_logprobs: Tensor | None = None
    token_weights: Tensor | None = None
    ref_logprobs: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    objective: Objective | CustomObjective = ops.PPO()  # noqa: RUF009
    kl: ops.KLPenalty | None = None
    entropy_coef: float = 0.0
    reduction: str = "token-mean"
    denominator: float = 1.0
    value: float | None = None  # the objective's, where `advantages` only give its gradient

    def arguments(self, take: Callable[[Tensor], Tensor] = lambda flat: flat) -> dict[str, Any]:
        """All but `entropy_coef`, which only the linear op takes. `take` lays a tensor out."""
        tensors = {
            "advantages": self.advantages,
            "old_logprobs": self.old_logprobs,
            "token_weights": self.token_weights,
            "ref_logprobs": self.ref_logprobs,
        }
        return {
            **{name: None if flat is None else take(flat) for name, flat in tensors.items()},
            "extras": {name: take(flat) for name, flat in self.extras.items()},
            "objective": self.objective,
            "kl": self.kl,
            "reduction": self.reduction,
            "denominator": self.denominator,
        }

    def couples_tokens(self) -> bool:
        """Whether a token's gradient may depend on the other tokens of its sequence."""
        objective = self.objective
        if self.reduction == "seq-mean-token-mean" or not isinstance(objective, Objective):
            return True
        return objective.couples_tokens(on_policy=self.old_logprobs is None)

    def evaluate(self, batch: Batch, scores: PolicyScores) -> ops.Loss:
        """Return the loss of given scores, which may carry a gradient."""
        terms = self if self.value is None else replace(self, advantages=0 * self.advantages)
        layout: dict[str, Any] = {"mask": batch.live, "cu_seqlens": batch.cu_seqlens}
        result = ops.policy_loss(
            scores.logprobs, entropy=scores.entropy, **terms.arguments(), **layout
        )
        loss = result.loss + (self.value or 0.0)
        if self.entropy_coef:
            # `-coef * entropy` has the form of REINFORCE's `-A * l`, and is reduced likewise.
            bonus = LossTerms(
                advantages=torch.full_like(self.advantages, self.entropy_coef),
                objective=ops.Reinforce(),
                reduction=self.reduction,
                denominator=self.denominator,
            )
            loss = loss + ops.policy_loss(scores.entropy, **bonus.arguments(), **layout).loss
        return replace(result, loss=loss)


Pass = Callable[[MicroBatch], tuple[Tensor | None, Sequence[Tensor]]]
"""Gives a micro-batch's part of the loss, if there is one to follow, and results per token."""


class Network:
    def __init__(
        self,
        config: LanguageConfig,
        ranks: Ranks,
        lr: float,
        wrap: Callable[[Any], nn.Module] | None = None,
    ) -> None:
        """`wrap` makes the module to train out of the causal model at `model.path`."""
        self._config, self._ranks = config.train, ranks
        # In fp32 whatever `model.dtype` is: in bf16 a step at a small learning rate rounds away.
        lm = load_model(config.model.path, "cpu", long_rope=config.model.long_rope is not False)
        choose_attention(lm, config.model, str(ranks.device))
        if config.model.lora_rank:
            add_adapters(lm, config.model)
        if config.model.gradient_checkpointing:
            checkpoint_layers(lm)
        self.packs_trees = models.sharing_obstacle(lm, lm) is None
        self.model: Any = wrap(lm) if wrap else lm

        dtype, offload = getattr(torch, config.model.dtype), config.model.offload
        sharded = ranks.size > 1 or (offload and ranks.device.type != "cpu")
        if sharded:
            ranks.shard(self.model, layers(lm), dtype, offload)
        else:
            self.model.to(ranks.device)
        # FSDP2 casts as it gathers. Autocast would keep a whole cast copy until the backward pass.
        self._autocast = dtype != torch.float32 and not sharded
        self._trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(self._trained, config.train, lr, ranks)

    def run(self, batch: Batch, one_pass: Pass, results: int) -> Tensor:
        """Add up the gradient over all ranks' micro-batches. Returns `[results, N]` on each."""
        ranks = self._ranks
        limits = self._config.micro_batch_tokens, self._config.micro_batch_rows
        flat = torch.zeros(results, len(batch.tokens))
        shares = micro_batch_rows(batch, ranks.size, *limits, as_trees=self.packs_trees)
        for rows in shares[ranks.rank]:
            micro = MicroBatch(batch, rows, ranks.device)
            with torch.autocast(ranks.device.type, torch.bfloat16, enabled=self._autocast):
                loss, outputs = one_pass(micro)
            if loss is not None:
                torch.autograd.backward(loss * ranks.size)  # FSDP2 averages over ranks
            for whole, part in zip(flat, outputs, strict=True):
                micro.put(whole, part)
        return ranks.sum(flat) if batch.rows and results else flat

    def release(self) -> Iterator[Tensor]:
        """Drop what can be made again, and yield all else that takes memory."""
        self.optimizer.drop_gradients()
        yield from self.model.parameters()
        yield from self.optimizer.tensors()

    def state_dict(self) -> State:
        return {
            "model": self._ranks.gather(self._trained.items(), copy=True),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        frozen = dict(self.model.named_parameters()).keys() - self._trained.keys()

        def trained(saved: Any) -> Any:
            """Older checkpoints also hold a vision encoder, or its adapters."""
            if not isinstance(saved, dict):
                return saved
            return {k: x for k, x in saved.items() if re.sub(r"lora_.*", "weight", k) not in frozen}

        self._ranks.scatter(self._trained, trained(state["model"]))
        self.optimizer.load_state_dict({k: trained(x) for k, x in state["optimizer"].items()})


class PolicyNetwork(Network):
    """The policy: its scores, its gradient and its weights for others."""

    def __init__(self, config: LanguageConfig, ranks: Ranks) -> None:
        self._tokenizer = load_tokenizer(config.model.path)
        self._temperature = config.rollout.temperature
        self._sample_below = config.train.sample_below
        self._adapted = config.model.lora_rank > 0
        super().__init__(config, ranks, config.train.lr)

    @torch.no_grad()
    def score(self, batch: Batch) -> PolicyScores:
        return PolicyScores(*self.run(batch, lambda micro: (None, self._scores(micro)), 2))

    def backward(self, batch: Batch, terms: LossTerms) -> PolicyScores:
        """Add the gradient of `terms`, and return the scores that it was taken at."""
        if terms.couples_tokens() and batch.has_split_trajectory():
            return self._backward_in_two_passes(batch, terms)

        def one_pass(micro: MicroBatch) -> tuple[Tensor, Sequence[Any]]:
            options = self._inputs(micro, self._sample_below) | terms.arguments(micro.take)
            result = models.policy_loss(self.model, entropy_coef=terms.entropy_coef, **options)
            return result.loss, (result.logprobs, result.entropy)

        return PolicyScores(*self.run(batch, one_pass, 2))

    def _backward_in_two_passes(self, batch: Batch, terms: LossTerms) -> PolicyScores:
        """A trajectory's segments need not fit in one micro-batch, yet its loss needs them all.

        So take the loss's slopes at the whole batch's scores, and carry them through the model.
        """
        scores = self.score(batch)
        leaves = PolicyScores(*(x.clone().requires_grad_() for x in scores))
        loss = terms.evaluate(batch, leaves).loss
        slopes = torch.autograd.grad(loss, leaves, materialize_grads=True)

        def one_pass(micro: MicroBatch) -> tuple[Tensor, Sequence[Tensor]]:
            pairs = zip(self._scores(micro, self._sample_below), slopes, strict=True)
            return torch.stack([(x * micro.take(slope)).sum() for x, slope in pairs]).sum(), ()

        self.run(batch, one_pass, 0)
        return scores

    def _scores(self, micro: MicroBatch, sample_below: float | None = None) -> PolicyScores:
        result = models.score(self.model, entropy=True, **self._inputs(micro, sample_below))
        assert result.entropy is not None
        return PolicyScores(result.logprobs, result.entropy)

    def _inputs(self, micro: MicroBatch, sample_below: float | None) -> dict[str, Any]:
        return {
            "input_ids": micro.input_ids,
            "loss_mask": micro.loss_mask,
            "groups": "auto",
            "temperature": self._temperature,
            "sample_below": sample_below,
            "support": micro.support(),
        }

    def changed_weights(self) -> dict[str, Tensor]:
        """Return on rank 0 all that training changes, as the plain model's parameters."""
        if self._adapted:
            return self._ranks.gather(merged_weights(self.model, self._ranks.whole), copy=False)
        return self._ranks.gather(self._trained.items(), copy=False)

    def save(self, folder: Path) -> None:
        state = self._ranks.gather(plain_state(self.model, self._ranks.whole), copy=False)
        if self._ranks.rank == 0:
            save_model(self.model, state, folder)
            self._tokenizer.save_pretrained(folder)
