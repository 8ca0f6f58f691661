"""Where the ops run: plain torch, SIMD kernels or GPU kernels, behind one interface."""

from rlfuse.backends._compiled import cpu_isa
from rlfuse.backends._gpu import blocks_to_fill, made_current
from rlfuse.backends._interface import (
    ADPO_SUMMARY,
    TD_SUMMARY,
    TOKEN_SUMMARY,
    AdpoConstants,
    Backend,
    Constants,
    Denominator,
    Distribution,
    Estimator,
    Formula,
    GaeInputs,
    GroupBaseline,
    Groups,
    Reduction,
    Softmax,
    SparseRows,
    TdInputs,
    TokenInputs,
)
from rlfuse.backends._memory import empty, recycled
from rlfuse.backends._reference.objectives import LOG_RATIO_LIMIT
from rlfuse.backends._reference.token_loss import token_shares
from rlfuse.backends._reference.vocabulary import squashed, weighted
from rlfuse.backends._segments import Segments, Sequences, grand_total
from rlfuse.backends._select import active_backend, requested, select, use_backend

__all__ = ["active_backend", "use_backend"]
