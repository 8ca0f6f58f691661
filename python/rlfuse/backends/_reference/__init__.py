"""The ops in plain torch: any device, and fp64."""

from rlfuse.backends._reference import (
    adpo,
    advantages,
    sparse,
    token_loss,
    twin_td_loss,
    vocabulary,
)


class ReferenceBackend:
    logprobs_forward = staticmethod(vocabulary.logprobs_forward)
    logprobs_backward = staticmethod(vocabulary.logprobs_backward)
    count_kept = staticmethod(sparse.count_kept)
    select_kept = staticmethod(sparse.select_kept)
    sampled_dots = staticmethod(sparse.sampled_dots)
    sparse_product = staticmethod(sparse.sparse_product)
    full_kl_forward = staticmethod(vocabulary.full_kl_forward)
    full_kl_backward = staticmethod(vocabulary.full_kl_backward)
    divergence_forward = staticmethod(vocabulary.divergence_forward)
    divergence_backward = staticmethod(vocabulary.divergence_backward)
    token_loss = staticmethod(token_loss.token_loss)
    group_advantages = staticmethod(advantages.group_advantages)
    gae = staticmethod(advantages.gae)
    whiten = staticmethod(advantages.whiten)
    adpo_forward = staticmethod(adpo.adpo_forward)
    adpo_backward = staticmethod(adpo.adpo_backward)
    twin_td_loss = staticmethod(twin_td_loss.twin_td_loss)
