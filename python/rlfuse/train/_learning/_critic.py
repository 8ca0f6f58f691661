"""PPO's critic: advantages by GAE, and its own updates."""

from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.config import LanguageConfig
from rlfuse.models import ValueModel
from rlfuse.train._learning._batches import Batch, MicroBatch
from rlfuse.train._learning._lesson import Lesson
from rlfuse.train._learning._network import Network
from rlfuse.train._learning._ranks import Ranks


class Critic(Network):
    def __init__(self, config: LanguageConfig, ranks: Ranks) -> None:
        super().__init__(config, ranks, config.algorithm.critic_lr or config.train.lr, ValueModel)
        self._algorithm = config.algorithm

    def advantages(self, lesson: Lesson) -> Tensor:
        """Return advantages under the critic as it is, and then fit it to the returns."""
        batch, config = lesson.batch, self._algorithm
        with torch.no_grad():
            (values,) = self.run(batch, lambda micro: (None, [self._values(micro)]), 1)
        advantages, returns = ops.gae(
            batch.token_rewards,
            values,
            batch.live,
            gamma=config.gamma,
            lam=config.lam,
            cu_seqlens=batch.cu_seqlens,
        )
        lesson.metrics["critic/value"] = batch.mean(values)
        if spread := _variance(batch, returns):
            lesson.metrics["critic/explained_variance"] = 1 - _variance(batch, advantages) / spread
        self._fit(lesson, values, returns)
        return ops.masked_whiten(advantages, batch.live) if config.whiten_advantages else advantages

    def _fit(self, lesson: Lesson, old: Tensor, returns: Tensor) -> None:
        self.optimizer.schedule(lesson.number)
        results, norms = [], []
        for part in lesson.parts:
            loss = partial(
                ops.value_loss, clip=self._algorithm.value_clip, denominator=int(part.live.sum())
            )
            self.optimizer.zero_grad()
            (values,) = self.run(part, partial(self._pass, loss, old, returns), 1)
            results.append(loss(values, returns, part.live, old_values=old))
            norms.append(self.optimizer.step())
        lesson.count_skips("critic", norms)
        lesson.metrics.update(
            {
                "critic/loss": fmean(float(one.loss) for one in results),
                "critic/clip_fraction": fmean(float(x.metrics["clip_fraction"]) for x in results),
                "critic/grad_norm": fmean(norms),
            }
        )

    def _pass(
        self, loss: partial[ops.Loss], old: Tensor, returns: Tensor, micro: MicroBatch
    ) -> tuple[Tensor, list[Tensor]]:
        values = self._values(micro)
        result = loss(values, micro.take(returns), micro.loss_mask, old_values=micro.take(old))
        return result.loss, [values]

    def _values(self, micro: MicroBatch) -> Tensor:
        return self.model(micro.input_ids, micro.loss_mask, micro.groups)


def _variance(batch: Batch, values: Tensor) -> float:
    return batch.mean((values.double() - batch.mean(values)).square())
