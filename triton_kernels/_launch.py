"""Declaring and launching kernels so that a batch of a new shape compiles nothing."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
from torch import Tensor

from rlfuse import backends

INTERPRETED = bool(triton.knobs.runtime.interpret)


def kernel(*, aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised only on constexprs and on the alignment of the pointers named."""

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        return triton.jit(
            do_not_specialize=[
                name
                for name, parameter in parameters.items()
                if name not in aligned and parameter.annotation is not triton.language.constexpr
            ]
        )(function)

    return declare


def launch(function: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs `function` on its first argument's device, and that device's current stream."""
    if 0 in grid:
        return
    # The interpreter's numpy would warn of the NaN and overflow in lanes that are masked anyway.
    with backends.made_current(args[0].device), np.errstate(all="ignore"):
        function[grid](*args, **{"enable_fp_fusion": True, **options})


def ample_registers() -> dict[str, int]:
    """Launch options for a kernel of few blocks. Left alone, ptxas spills to fit more on a core."""
    if INTERPRETED or triton.runtime.driver.active.get_current_target().backend != "cuda":
        return {}
    return {"maxnreg": 128}


def strided(*operands: Tensor | None) -> list[Any]:
    """Each 2-D operand, then its two strides, which are 0 where it broadcasts."""
    arguments: list[Any] = []
    for x in operands:
        strides = (0 if x is None or x.shape[i] == 1 else x.stride(i) for i in (0, 1))
        arguments += [x, *strides]
    return arguments


def sequence_count(lead: Tensor, cu_seqlens: Tensor | None) -> int:
    return lead.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
