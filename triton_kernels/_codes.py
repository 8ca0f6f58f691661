"""The backends' enums, as constants that a kernel may read."""

import triton.language as tl

from rlfuse.backends._interface import Baseline, Estimator, Kind, Reduction

KL_ONLY = tl.constexpr(Kind.KL_ONLY.value)
VALUE = tl.constexpr(Kind.VALUE.value)
PPO = tl.constexpr(Kind.PPO.value)
CISPO = tl.constexpr(Kind.CISPO.value)
SAPO = tl.constexpr(Kind.SAPO.value)
REINFORCE = tl.constexpr(Kind.REINFORCE.value)
DRO = tl.constexpr(Kind.DRO.value)
DPPO_TV = tl.constexpr(Kind.DPPO_TV.value)
DPPO_KL = tl.constexpr(Kind.DPPO_KL.value)
GMPO = tl.constexpr(Kind.GMPO.value)
VESPO = tl.constexpr(Kind.VESPO.value)

K1 = tl.constexpr(Estimator.K1.value)
K2 = tl.constexpr(Estimator.K2.value)
ABS = tl.constexpr(Estimator.ABS.value)

TOKEN_MEAN = tl.constexpr(Reduction.TOKEN_MEAN.value)
SEQ_MEAN_TOKEN_MEAN = tl.constexpr(Reduction.SEQ_MEAN_TOKEN_MEAN.value)
UNREDUCED = tl.constexpr(Reduction.NONE.value)

GRPO = tl.constexpr(Baseline.GRPO.value)
RLOO = tl.constexpr(Baseline.RLOO.value)
