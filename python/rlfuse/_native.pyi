from collections.abc import Callable, Sequence

_Kernel = Callable[[list[object], Sequence[float], int, int, int], None]

class Kernels:
    logprobs_forward: _Kernel
    logprobs_backward: _Kernel
    count_kept: _Kernel
    select_kept: _Kernel
    sampled_dots: _Kernel
    sparse_product: _Kernel
    full_kl_forward: _Kernel
    full_kl_backward: _Kernel
    token_loss: _Kernel
    group_advantages: _Kernel
    gae: _Kernel
    whiten: _Kernel
    adpo_forward: _Kernel
    adpo_backward: _Kernel
    twin_td_loss: _Kernel

PART_FLOATS: int
SUMS_WIDTH: int
TD_RUN: int
WHITEN_RUN: int

def usable_cpu_kernels() -> list[tuple[str, Kernels]]: ...
def cuda_kernels() -> list[tuple[str, Kernels]]: ...
def advise_huge_pages(address: int, bytes: int, /) -> None: ...
