"""The public functions: each checks its input, picks a backend and registers its gradient."""

from rlfuse.ops._adpo import ADPO, adpo_advantages, adpo_loss
from rlfuse.ops._custom_objective import CustomObjective, Tokens
from rlfuse.ops._full_kl import full_kl
from rlfuse.ops._gae import discounted_returns, gae
from rlfuse.ops._group_advantages import group_advantages, robust_weights
from rlfuse.ops._head import GPU_CHUNK_ROWS, has_mixed_matmul
from rlfuse.ops._inputs import GroupIds, group_numbers
from rlfuse.ops._linear_adpo_loss import linear_adpo_loss
from rlfuse.ops._linear_cross_entropy import linear_cross_entropy
from rlfuse.ops._linear_distill_loss import linear_distill_loss
from rlfuse.ops._linear_logprobs import IndexedHidden, check_sample_below, linear_logprobs
from rlfuse.ops._linear_policy_loss import linear_policy_loss
from rlfuse.ops._objectives import (
    CISPO,
    DPPO,
    DRO,
    GMPO,
    GSPO,
    KL_ESTIMATORS,
    MIS,
    OBJECTIVES,
    PPO,
    SAPO,
    VESPO,
    KLPenalty,
    Objective,
    Reinforce,
)
from rlfuse.ops._policy_loss import objective_code, policy_loss, token_kl, value_loss
from rlfuse.ops._results import ImportanceWeights, Loss, TokenScores
from rlfuse.ops._score_centering import ScoreCentering
from rlfuse.ops._shaping import importance_weights, kl_penalized_rewards, masked_whiten
from rlfuse.ops._token_logprobs import token_logprobs
from rlfuse.ops._topk_distill_loss import topk_distill_loss
from rlfuse.ops._twin_td_loss import twin_td_loss

__all__ = [
    "ADPO",
    "CISPO",
    "DPPO",
    "DRO",
    "GMPO",
    "GSPO",
    "MIS",
    "OBJECTIVES",
    "PPO",
    "SAPO",
    "VESPO",
    "ImportanceWeights",
    "KLPenalty",
    "Loss",
    "Objective",
    "Reinforce",
    "ScoreCentering",
    "TokenScores",
    "Tokens",
    "adpo_advantages",
    "adpo_loss",
    "discounted_returns",
    "full_kl",
    "gae",
    "group_advantages",
    "importance_weights",
    "kl_penalized_rewards",
    "linear_adpo_loss",
    "linear_cross_entropy",
    "linear_distill_loss",
    "linear_logprobs",
    "linear_policy_loss",
    "masked_whiten",
    "policy_loss",
    "robust_weights",
    "token_kl",
    "token_logprobs",
    "topk_distill_loss",
    "twin_td_loss",
    "value_loss",
]
