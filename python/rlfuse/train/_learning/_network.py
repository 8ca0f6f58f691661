"""A model in training: this rank's share of it, its optimizer, and its passes over a batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlfuse.config import LanguageConfig
from rlfuse.models import checkpoint_layers, layers
from rlfuse.rollout import choose_attention, load_model
from rlfuse.train._learning._batches import Batch, MicroBatch, micro_batch_rows
from rlfuse.train._learning._lora import add_adapters
from rlfuse.train._learning._optimizer import Optimizer
from rlfuse.train._learning._ranks import Ranks
from rlfuse.train._records import State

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
        lm = load_model(config.model.path, "cpu")
        choose_attention(lm, config.model, str(ranks.device))
        if config.model.lora_rank:
            add_adapters(lm, config.model)
        if config.model.gradient_checkpointing:
            checkpoint_layers(lm)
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
        ranks, limits = (
            self._ranks,
            (self._config.micro_batch_tokens, self._config.micro_batch_rows),
        )
        flat = torch.zeros(results, len(batch.tokens))
        for rows in micro_batch_rows(batch.rows, ranks.rank, ranks.size, *limits):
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
        self._ranks.scatter(self._trained, state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
