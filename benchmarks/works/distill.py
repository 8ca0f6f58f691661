"""The heads of SFT and distillation."""

from functools import partial
from types import SimpleNamespace as Inputs

import torch
from torch import Tensor

import rlfuse
from works import linear, sparse
from works.base import ON_GPU, Contestant, Work, ours, plain
from works.linear import HIDDEN, LENGTH, ROWS, VOCABULARY

SHAPE = f"{ROWS * LENGTH:,} x {HIDDEN:,} x {VOCABULARY:,}, " + ("bf16" if ON_GPU else "fp32")
# On the CPU, TRL is fastest with tiles that stay in the cache, far below its default of 32,768.
TRL_TILES = [(4096, 4096), (4096, 32_768)] if ON_GPU else [(4096, 256), (256, 1024)]
TRL_CHUNKS = (4096, 32_768) if ON_GPU else (256, 1024)


def with_teacher(x: Inputs) -> Inputs:
    x.teacher = [(y + 0.3 * y.std() * torch.randn_like(y)).detach() for y in x.leaves]
    return x


def fused(beta: float, x: Inputs) -> Tensor:
    return rlfuse.linear_distill_loss(x.hidden, x.weight, *x.teacher, beta=beta).loss


def trl(beta: float, tokens: int, vocabulary: int, x: Inputs) -> Tensor:
    """TRL's tile sizes are constants of its module, which backward reads too."""
    from trl.kernels import chunked_divergence as module

    module.TOKEN_CHUNK_SIZE, module.VOCAB_CHUNK_SIZE = tokens, vocabulary
    student = x.hidden.flatten(0, 1), x.weight, None
    teacher = x.teacher[0].flatten(0, 1), x.teacher[1], None
    return module.ChunkedDivergenceFunction.apply(*student, *teacher, beta)[0].mean()


def four_matmuls(x: Inputs) -> Tensor:
    torch.mm(x.teacher[0].flatten(0, 1), x.teacher[1].T, out=linear.buffers()[0])
    return linear.three_matmuls(x)


def peers(beta: float) -> dict[str, Contestant]:
    return {f"TRL, tile {n} x {v}": partial(trl, beta, n, v) for n, v in TRL_TILES}


def cross_entropy(x: Inputs, **options: object) -> Tensor:
    return rlfuse.linear_cross_entropy(x.hidden, x.weight, x.targets, **options).loss


def plain_cross_entropy(x: Inputs) -> Tensor:
    logits = (x.hidden.flatten(0, 1) @ x.weight.T).float()
    return torch.nn.functional.cross_entropy(logits, x.targets.flatten())


def trl_cross_entropy(chunk: int, x: Inputs) -> Tensor:
    return -linear.trl_logprobs(chunk, x).mean()


def liger_cross_entropy(x: Inputs) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(x.weight, x.hidden.flatten(0, 1), x.targets.flatten())


def liger_scaled(chunk: int, x: Inputs) -> Tensor:
    """Liger's only cross-entropy for the CPU. Its chunk size is a constant of its module."""
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as module

    module._FALLBACK_CHUNK_SIZE = chunk
    function = module.LigerFusedLinearScaledCrossEntropyFunction
    return function.apply(x.hidden.flatten(0, 1), x.weight, x.targets.flatten()).mean()


# Only a trained model's softmax is peaked enough to sample, and other runs are offline.
WORKS = {
    **{
        f"distill-{name}": Work(
            f"`linear_distill_loss`, beta {beta}, random {SHAPE}",
            lambda: with_teacher(linear.make_inputs()),
            {**ours(partial(fused, beta)), **peers(beta), "(four matmuls)": four_matmuls},
        )
        for name, beta in [("reverse", 1), ("mixed", 0.5)]
    },
    "cross-entropy": Work(
        "`linear_cross_entropy`, exact gradient, "
        + ("SmolLM2's 1,024 tokens" if sparse.TRAINED else f"random {SHAPE}"),
        sparse.make_inputs if sparse.TRAINED else linear.make_inputs,
        {
            **ours(cross_entropy),
            **(
                {"sampled rlfuse": partial(cross_entropy, sample_below=sparse.THETA)}
                if sparse.TRAINED
                else {}
            ),
            "torch.compile": plain(plain_cross_entropy)["torch.compile"],
            **{f"TRL, chunk {n}": partial(trl_cross_entropy, n) for n in TRL_CHUNKS},
            **(
                {"Liger": liger_cross_entropy}
                if ON_GPU
                else {f"Liger, chunk {n}": partial(liger_scaled, n) for n in (64, 128)}
            ),
        },
        tolerance=1e-2 if sparse.TRAINED else 1e-3,
    ),
}
