"""The Triton backend. These launchers are `rlfuse.backends._interface.Backend`, and not public."""

from ._adpo import adpo_backward, adpo_forward
from ._divergence import divergence_backward, divergence_forward
from ._full_kl import full_kl_backward, full_kl_forward
from ._gae import gae
from ._group_advantages import group_advantages
from ._launch import INTERPRETED
from ._logprobs import logprobs_backward, logprobs_forward
from ._selection import count_kept, select_kept
from ._sparse_products import sampled_dots, sparse_product
from ._token_loss import token_loss
from ._twin_td_loss import twin_td_loss
from ._whiten import whiten

__all__ = [
    "INTERPRETED",
    "adpo_backward",
    "adpo_forward",
    "count_kept",
    "divergence_backward",
    "divergence_forward",
    "full_kl_backward",
    "full_kl_forward",
    "gae",
    "group_advantages",
    "logprobs_backward",
    "logprobs_forward",
    "sampled_dots",
    "select_kept",
    "sparse_product",
    "token_loss",
    "twin_td_loss",
    "whiten",
]
