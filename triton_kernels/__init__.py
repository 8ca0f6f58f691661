"""The Triton backend. These launchers are `rlfuse.backends._interface.Backend`, and not public."""

from ._adpo import adpo_backward, adpo_forward
from ._full_kl import full_kl_backward, full_kl_forward
from ._gae import gae
from ._group_advantages import group_advantages
from ._launch import INTERPRETED
from ._logprobs import logprobs_backward, logprobs_forward
from ._token_loss import token_loss
from ._twin_td_loss import twin_td_loss

__all__ = [
    "INTERPRETED",
    "adpo_backward",
    "adpo_forward",
    "full_kl_backward",
    "full_kl_forward",
    "gae",
    "group_advantages",
    "logprobs_backward",
    "logprobs_forward",
    "token_loss",
    "twin_td_loss",
]
