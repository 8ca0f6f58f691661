"""A model in training: this rank's share of it, and its passes over a batch."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlfuse import models, ops
from rlfuse.config import LanguageConfig
from rlfuse.models import OutputHead, checkpoint_layers, layers
from rlfuse.ops import CustomObjective, IndexedHidden, Objective
from rlfuse.rollout import choose_attention, load_tokenizer, save_model
from rlfuse.train._batches import Batch, MicroBatch, micro_batch_rows
from rlfuse.train._job import State
from rlfuse.train._lora import add_adapters, plain_state
from rlfuse.train._optimizer import Optimizer
from rlfuse.train._ranks import OwnRows, Ranks
from rlfuse.train._shards import Shards
from rlfuse.train._teacher import DIVERGENCE, Divergence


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
    divergence: Divergence | None = None  # a further term, whose value the backward pass finds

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
            loss = loss - self.entropy_coef * self.reduce(batch, scores.entropy)
        if self.divergence is None:
            return replace(result, loss=loss)
        weighted, total = self.divergence.sums
        mean = total / batch.live.sum().clamp(min=1)
        return replace(result, loss=loss + weighted, metrics={**result.metrics, DIVERGENCE: mean})

    def reduce(self, batch: Batch, values: Tensor) -> Tensor:
        """Add `[N]` values up as the token losses are. They are REINFORCE's `-A * l` at A = -1."""
        terms = LossTerms(
            advantages=-torch.ones_like(self.advantages),
            objective=ops.Reinforce(),
            reduction=self.reduction,
            denominator=self.denominator,
        )
        layout: dict[str, Any] = {"mask": batch.live, "cu_seqlens": batch.cu_seqlens}
        return ops.policy_loss(values, **terms.arguments(), **layout).loss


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
        with ranks.loading(config.model.path, "float32", config.model.long_rope is not False) as lm:
            choose_attention(lm, config.model, str(ranks.device))
            if config.model.lora_rank:
                add_adapters(lm, config.model)
            if config.model.gradient_checkpointing:
                checkpoint_layers(lm)
            self.packs_trees = models.sharing_obstacle(lm, lm) is None
            self.model: Any = wrap(lm) if wrap else lm
            sharded = ranks.place(self.model, layers(lm), config.model)
        # FSDP2 casts as it gathers. Autocast would keep a whole cast copy until the backward pass.
        self._autocast = config.model.dtype != "float32" and not sharded
        self._trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(self._trained, config.train, lr, ranks)

    def run(self, batch: Batch, one_pass: Pass, results: int) -> Tensor:
        """Add up the gradient over all ranks' micro-batches. Returns `[results, N]` on each."""
        ranks = self._ranks
        limits = self._config.micro_batch_tokens, self._config.micro_batch_rows
        flat = torch.zeros(results, len(batch.tokens))
        shares = micro_batch_rows(batch, ranks.size, *limits, as_trees=self.packs_trees)
        places, values = [], []
        for rows in shares[ranks.rank]:
            micro = MicroBatch(batch, rows, ranks.device)
            with torch.autocast(ranks.device.type, torch.bfloat16, enabled=self._autocast):
                loss, outputs = one_pass(micro)
            if loss is not None:
                torch.autograd.backward(loss * ranks.size)  # FSDP2 averages over ranks
            places.append(micro.places)
            values.append(torch.stack([micro.real(part) for part in outputs]))
        if not places:
            return flat
        flat[:, torch.cat(places)] = torch.cat(values, 1).to(flat)  # one wait for all of them
        return ranks.sum(flat)

    def release(self) -> Iterator[Tensor]:
        """Drop what can be made again, and yield all else that takes memory."""
        self.optimizer.drop_gradients()
        yield from self.model.parameters()
        yield from self.optimizer.tensors()

    def state_dict(self) -> State:
        return {"model": Shards(self._trained), "optimizer": self.optimizer.state_dict()}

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
        # Adapters are small, and the samplers merge them in fp32 before they round.
        self._sent_dtype = getattr(
            torch, "float32" if config.model.lora_rank else config.model.dtype
        )
        super().__init__(config, ranks, config.train.lr)

    @torch.no_grad()
    def score(self, batch: Batch) -> PolicyScores:
        def one_pass(micro: MicroBatch) -> tuple[None, Sequence[Any]]:
            result = micro.through(self.model, partial(self._scores, micro, None))
            return None, (result.logprobs, result.entropy)

        return PolicyScores(*self.run(batch, one_pass, 2))

    def backward(self, batch: Batch, terms: LossTerms) -> PolicyScores:
        """Add the gradient of `terms`, and return the scores that it was taken at."""
        loss = partial(self._loss, terms)
        if terms.couples_tokens() and batch.has_split_trajectory():
            loss = partial(self._linear_loss, self._slopes(batch, terms))

        def one_pass(micro: MicroBatch) -> tuple[Tensor, Sequence[Any]]:
            op = partial(loss, micro)
            if terms.divergence is None:
                result = micro.through(self.model, op)
            else:
                result = terms.divergence.added_to(op, self.model, micro)
            return result.loss, (result.logprobs, result.entropy)

        scores = PolicyScores(*self.run(batch, one_pass, 2))
        if terms.divergence is not None:
            terms.divergence.sums = self._ranks.sum(terms.divergence.sums).cpu()
        return scores

    def _loss(
        self,
        terms: LossTerms,
        micro: MicroBatch,
        hidden: IndexedHidden,
        head: OutputHead,
        live: Tensor,
    ) -> ops.Loss:
        options = self._options(micro, head, self._sample_below) | terms.arguments(micro.take)
        options |= {"mask": live, "entropy_coef": terms.entropy_coef}
        return ops.linear_policy_loss(hidden, head.weight, micro.input_ids, **options)

    def _slopes(self, batch: Batch, terms: LossTerms) -> Sequence[Tensor]:
        """A trajectory's segments need not fit in one micro-batch, yet its loss needs them all.

        So take the loss's slopes at the whole batch's scores, to carry them through the model.
        """
        leaves = PolicyScores(*(x.clone().requires_grad_() for x in self.score(batch)))
        loss = replace(terms, divergence=None).evaluate(batch, leaves).loss
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    def _linear_loss(self, slopes: Sequence[Tensor], micro: MicroBatch, *inputs: Any) -> ops.Loss:
        scores = self._scores(micro, self._sample_below, *inputs)
        assert scores.entropy is not None
        loss = scores.logprobs * micro.take(slopes[0]) + scores.entropy * micro.take(slopes[1])
        logprobs, entropy = scores.logprobs.detach(), scores.entropy.detach()
        return ops.Loss(loss=loss.sum(), metrics={}, logprobs=logprobs, entropy=entropy)

    def _scores(
        self,
        micro: MicroBatch,
        below: float | None,
        hidden: IndexedHidden,
        head: OutputHead,
        live: Tensor,
    ) -> ops.TokenScores:
        options: dict[str, Any] = {**self._options(micro, head, below), "entropy": True}
        return ops.linear_logprobs(hidden, head.weight, micro.input_ids, live, **options)

    def _options(self, micro: MicroBatch, head: OutputHead, below: float | None) -> dict[str, Any]:
        own = {"temperature": self._temperature, "sample_below": below, "support": micro.support()}
        return head.options | own

    def changed_weights(self) -> OwnRows:
        """Return this rank's rows of all that training changes, as the samplers take them."""
        return OwnRows(self._trained, self._sent_dtype)

    def save(self, folder: Path) -> None:
        ranks = self._ranks
        with ranks.gathered(plain_state(self.model, ranks.whole), folder.parent) as state:
            if ranks.rank == 0:
                save_model(self.model, state, folder)
                self._tokenizer.save_pretrained(folder)
