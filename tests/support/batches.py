"""Random batches that reach every branch of the objectives."""

from dataclasses import dataclass, fields

import torch

ESTIMATORS = ["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+"]
THETA = 2**-5
REDUCTIONS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"]


def flatten(result):
    """A `Loss` as a list of tensors."""
    scores = [] if result.logprobs is None else [result.logprobs, result.entropy]
    return [result.loss, *(result.metrics[key] for key in sorted(result.metrics)), *scores]


@dataclass
class Batch:
    """Every field is `[B, ...]`. With more than two rows, the second has no live token."""

    logprobs: torch.Tensor
    old: torch.Tensor
    ref: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    mask: torch.Tensor
    rewards: torch.Tensor
    groups: torch.Tensor

    @classmethod
    def random(cls, rows, width, dtype=torch.float32, logprobs=None):
        if logprobs is None:
            logprobs = -2 * torch.rand(rows, width) - 0.05
        drift = 0.3 * torch.randn(rows, width)
        # Mostly cancelling within a row, or VESPO's weight would vanish in long ones.
        drift -= (drift.mean(1, keepdim=True) if width > 4 else 0) + torch.randn(rows, 1) / width
        mask = torch.rand(rows, width) > (0.25 if width < 50 else 0.02)
        if rows > 2:
            mask[1] = False
        floats = (
            logprobs,
            (logprobs + drift).clamp(max=-0.01),
            logprobs + 0.5 * torch.randn(rows, width),
            torch.randn(rows, width) * (torch.rand(rows, width) > 0.1),
            2 * torch.rand(rows, width),
        )
        groups = torch.randint(1 + rows // 3, (rows,)) * 1000 - 7
        return cls(*(x.to(dtype) for x in floats), mask, torch.randn(rows), groups)

    def map(self, per_token, per_row=lambda x: x):
        values = (getattr(self, field.name) for field in fields(self))
        return Batch(*((per_token if x.dim() > 1 else per_row)(x) for x in values))

    def take(self, rows):
        return self.map(lambda x: x[rows], lambda x: x[rows])


@dataclass
class HeadBatch:
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    targets: torch.Tensor
    tokens: Batch

    def sets(self, size=6):
        """A padded support that holds each target, with padding and repeats in any place."""
        ids = torch.randint(len(self.weight), (*self.targets.shape, size))
        ids[torch.rand(ids.shape) < 0.3] = -1
        ids[..., 0] = ids[..., -1]
        return ids.scatter(-1, torch.randint_like(ids[..., :1], size), self.targets[..., None])

    @classmethod
    def peaked(cls, rows=3, width=4, size=21, vocabulary=4099, dtype=torch.float32):
        """With `THETA`, its rows keep few enough tokens for sparse products on any device."""
        return cls.random(rows, width, size, vocabulary, dtype, spread=4)

    @classmethod
    def random(cls, rows=3, width=4, size=16, vocabulary=67, dtype=torch.float32, spread=2):
        hidden = torch.randn(rows, width, size).to(dtype)
        weight = (torch.randn(vocabulary, size) * spread / size**0.5).to(dtype)
        bias = (0.1 * torch.randn(vocabulary)).to(dtype)
        log_p = torch.log_softmax(hidden.float() @ weight.float().T, -1)
        targets = torch.multinomial(log_p.exp().flatten(0, 1), 1).view(rows, width)
        logprobs = log_p.gather(2, targets[..., None])[..., 0]
        return cls(hidden, weight, bias, targets, Batch.random(rows, width, logprobs=logprobs))
