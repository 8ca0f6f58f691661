"""Flash attention's two calls in plain torch, put where transformers loads the real ones."""

from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as loader


def _attend(q, k, v, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, s_aux=None, **_):
    """One sequence, `[tokens, heads, D]`. The last query lines up with the last key."""
    assert causal
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.to(wide), k) * softmax_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    places = torch.arange(len(k), device=q.device)
    behind = places[-len(q) :, None] - places
    reach = window_size[0] if window_size[0] >= 0 else len(k)
    logits = logits.masked_fill((behind < 0) | (behind > reach), -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if s_aux is not None:
        total = total.logaddexp(s_aux[:, None, None])
    return torch.einsum("hqk,khd->qhd", (logits - total).exp(), v).to(dtype)


def flash_attn_func(q, k, v, **options):
    return torch.stack([_attend(*row, **options) for row in zip(q, k, v, strict=True)])


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    for x, bounds, most in ((q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k)):
        assert bounds.dtype == torch.int32
        assert (bounds[0], bounds[-1], bounds.diff().max()) == (0, len(x), most)
    options = softmax_scale, causal, window_size, softcap, s_aux
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([_attend(q[a:b], k[c:d], v[c:d], *options) for (a, b), (c, d) in spans])


def use_stand_in(patch, model):
    """Until `patch` is undone, `model` has flash_attention_2, through transformers' own code."""
    functions = (
        flash_attn_func,
        flash_attn_varlen_func,
        None,
        loader._pad_input,
        loader._unpad_input,
    )
    patch.setattr(loader, "_lazy_imports", lambda *_, **__: functions)
    patch.setattr(loader, "_loaded_implementation", None)
    patch.setattr(model.config, "_attn_implementation", "flash_attention_2")
