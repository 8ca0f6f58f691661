import torch

import rlfuse.backends._interface

class Kernels:
    def logprobs_forward(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        mask: torch.Tensor,
        softmax: rlfuse.backends._interface.Softmax,
        logprobs: torch.Tensor,
        entropy: torch.Tensor | None,
        stats: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def logprobs_backward(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        mask: torch.Tensor,
        softmax: rlfuse.backends._interface.Softmax,
        stats: torch.Tensor,
        grad_logprobs: torch.Tensor,
        grad_entropy: torch.Tensor | None,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def full_kl_forward(
        self,
        logits: torch.Tensor,
        ref: torch.Tensor,
        mask: torch.Tensor,
        scale: float,
        kl: torch.Tensor,
        stats: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def full_kl_backward(
        self,
        logits: torch.Tensor,
        ref: torch.Tensor,
        mask: torch.Tensor,
        scale: float,
        stats: torch.Tensor,
        grad: torch.Tensor,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def divergence_forward(
        self,
        student: rlfuse.backends._interface.Distribution,
        teacher: rlfuse.backends._interface.Distribution,
        beta: float,
        sums: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def divergence_backward(
        self,
        student: rlfuse.backends._interface.Distribution,
        teacher: rlfuse.backends._interface.Distribution,
        beta: float,
        sums: torch.Tensor,
        grad: torch.Tensor,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def count_kept(
        self,
        logits: torch.Tensor,
        softmax: rlfuse.backends._interface.Softmax,
        stats: torch.Tensor,
        thresholds: torch.Tensor,
        counts: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def select_kept(
        self,
        logits: torch.Tensor,
        softmax: rlfuse.backends._interface.Softmax,
        stats: torch.Tensor,
        thresholds: torch.Tensor,
        uniforms: torch.Tensor,
        targets: torch.Tensor,
        offsets: torch.Tensor,
        ids: torch.Tensor,
        kept_logits: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def sampled_dots(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        rows: torch.Tensor,
        ids: torch.Tensor,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def sparse_product(
        self,
        sparse: rlfuse.backends._interface.SparseRows,
        table: torch.Tensor,
        rounding: torch.dtype,
        accumulate: bool,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def token_loss(
        self,
        inputs: rlfuse.backends._interface.TokenInputs,
        formula: rlfuse.backends._interface.Formula,
        constants: rlfuse.backends._interface.Constants,
        denominator: rlfuse.backends._interface.Denominator,
        loss: torch.Tensor,
        slopes: torch.Tensor | None,
        summary: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def adpo_forward(
        self,
        inputs: rlfuse.backends._interface.TokenInputs,
        rewards: torch.Tensor,
        groups: rlfuse.backends._interface.Groups,
        constants: rlfuse.backends._interface.AdpoConstants,
        group_count: rlfuse.backends._interface.Denominator,
        token_count: rlfuse.backends._interface.Denominator,
        loss: torch.Tensor,
        row_slopes: torch.Tensor,
        summary: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def adpo_backward(
        self,
        inputs: rlfuse.backends._interface.TokenInputs,
        row_slopes: torch.Tensor,
        summary: torch.Tensor,
        grad: torch.Tensor,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def twin_td_loss(
        self,
        inputs: rlfuse.backends._interface.TdInputs,
        gamma: float,
        fixed_alpha: float,
        denominator: rlfuse.backends._interface.Denominator,
        loss: torch.Tensor,
        slopes: torch.Tensor | None,
        summary: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def group_advantages(
        self,
        rewards: torch.Tensor,
        groups: rlfuse.backends._interface.Groups,
        baseline: int,
        eps: float,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def gae(
        self,
        inputs: rlfuse.backends._interface.GaeInputs,
        gamma: float,
        lam: float,
        advantages: torch.Tensor,
        returns: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...
    def whiten(
        self,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        eps: float,
        out: torch.Tensor,
        launch: rlfuse.backends._interface.Launch,
    ) -> None: ...

def usable_cpu_kernels() -> list[tuple[str, Kernels]]: ...
def cuda_kernels() -> list[tuple[str, Kernels]]: ...
def advise_huge_pages(address: int, size: int) -> None: ...
