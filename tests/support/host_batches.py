"""Token batches for comparing a host's loss with its drop-in."""

import itertools
from types import SimpleNamespace

import torch


def token_batch(empty_row=True):
    """Ratios reach every clip, rows have holes, and advantages of each sign include 0."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    mask = torch.arange(9) < torch.tensor([9, 4, 1, 7, 0 if empty_row else 2, 9, 6, 8])[:, None]
    mask[0, 3:5] = False
    logprobs = -0.05 - 1.5 * noise(8, 9).abs()
    return SimpleNamespace(
        mask=mask,
        logprobs=logprobs,
        old=(logprobs + 0.9 * noise(8, 9)).clamp(max=-0.02),
        other=(logprobs + 0.5 * noise(8, 9)).clamp(max=-0.02),
        row_advantages=torch.tensor([1.2, -0.7, 0.4, 0, 1, -1.5, 0.3, -0.2])[:, None].expand(8, 9),
        token_advantages=noise(8, 9) * (noise(8, 9) > -1),
        weights=(0.3 * noise(8, 9)).exp(),
    )


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def poisoned(x, mask):
    return x.masked_fill(mask == 0, torch.nan)


def assert_same(ours, theirs, context=None):
    """To fp32 rounding."""
    torch.testing.assert_close(
        ours, theirs, rtol=2e-5, atol=2e-6, check_dtype=False, msg=lambda m: f"{m}\n{context}"
    )


def assert_sampled(draw, exact, draws=12):
    """Each `draw()` differs from the `exact` gradients, and the draws' mean is far closer."""

    def flat(gradients):
        tensors = gradients.values() if isinstance(gradients, dict) else gradients
        return torch.cat([x.flatten() for x in tensors])

    torch.manual_seed(0)
    errors = torch.stack([flat(draw()) - flat(exact) for _ in range(draws)])
    assert errors.norm(dim=1).min() > 1e-2 * flat(exact).norm()
    assert errors.mean(0).norm() < 1.6 * errors.norm(dim=1).mean() / draws**0.5
