"""Tolerances that come from the data: twice plain fp32 torch's own error, plus a rounding floor."""

import torch

from rlfuse.ops import _head

EPS = torch.finfo(torch.float32).eps


def run(function, *leaves):
    """The function's outputs, then the gradients of a fixed random mix of them."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    mix = [
        (x * (0.5 + torch.rand(x.shape, generator=generator, device="cpu")).to(x.device)).sum()
        for x in outputs
        if x.requires_grad
    ]
    gradients = torch.autograd.grad(sum(mix), leaves) if mix else []
    return [x.detach() for x in (*outputs, *gradients)]


def assert_within(ours, exact, plain=None, *, scale=0.0, ulps=4, label=""):
    """`scale` is the size of the terms behind a result, where they may cancel in it."""
    assert ours.shape == exact.shape, label
    exact = exact.double()
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite].double(), exact[~finite], equal_nan=True)
    if not finite.any():
        return
    own = 0.0 if plain is None else (plain.double() - exact)[finite].abs().max()
    exact = exact[finite]
    allowed = 2 * own + ulps * EPS * max(scale, exact.abs().max().item()) + 1e-37
    if ours.dtype in (torch.bfloat16, torch.float16):
        info = torch.finfo(ours.dtype)
        allowed = allowed + 0.5 * info.eps * exact.abs().clamp(min=info.tiny)
    error = (ours[finite].double() - exact).abs()
    assert (error <= allowed).all(), f"{label}: {(error / allowed).max():.3g} times the tolerance"


def assert_accurate(function, oracle, *leaves, gradient_ulps=0, **tolerance):
    """Compares outputs and gradients with the oracle's in float64. Returns the function's."""
    ours = run(function, *leaves)
    exact = run(oracle, *(x.double() for x in leaves))
    plain = run(oracle, *(x.float() for x in leaves))
    for i, results in enumerate(zip(ours, exact, plain, strict=True)):
        wider = {"ulps": gradient_ulps} if gradient_ulps and i >= len(ours) - len(leaves) else {}
        assert_within(*results, label=f"result {i}", **tolerance | wider)
    return ours


def head_ulps(weight, dtype=None):
    """On a GPU, a half-precision head rounds the logits' gradient before its two matmuls."""
    dtype = dtype or weight.dtype
    rounds = dtype.itemsize == 2 and _head.has_mixed_matmul(weight.device, dtype)
    return torch.finfo(dtype).eps / EPS if rounds else 0


def assert_head_accurate(function, oracle, hidden, weight, *bias, **tolerance):
    leaves = hidden, weight, *bias
    return assert_accurate(function, oracle, *leaves, gradient_ulps=head_ulps(weight), **tolerance)


def assert_same(these, those, *, ulps=8, scale=0.0):
    """Two lists of results, equal to rounding."""
    for i, (this, that) in enumerate(zip(these, those, strict=True)):
        assert_within(this, that, ulps=ulps, scale=scale, label=f"result {i}")


def assert_identical(these, those):
    for this, that in zip(these, those, strict=True):
        torch.testing.assert_close(this, that, rtol=0, atol=0, equal_nan=True)
