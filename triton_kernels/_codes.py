"""The backends' enums, as constants that a kernel may read."""

import triton.language as tl

from rlfuse.backends import Estimator, GroupBaseline, Reduction

K1 = tl.constexpr(Estimator.K1.value)
K2 = tl.constexpr(Estimator.K2.value)
ABS = tl.constexpr(Estimator.ABS.value)

TOKEN_MEAN = tl.constexpr(Reduction.TOKEN_MEAN.value)
SEQ_MEAN_TOKEN_MEAN = tl.constexpr(Reduction.SEQ_MEAN_TOKEN_MEAN.value)
UNREDUCED = tl.constexpr(Reduction.NONE.value)

GRPO = tl.constexpr(GroupBaseline.GRPO.value)
RLOO = tl.constexpr(GroupBaseline.RLOO.value)
