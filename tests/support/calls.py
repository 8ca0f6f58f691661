"""One typical call of every op."""

import torch

import rlfuse
from support.batches import HeadBatch, flatten

KL = rlfuse.KLPenalty(coef=0.1)
ADPO = rlfuse.ADPO(beta_anchor_kl=0.1)


def custom(t):
    return -t.advantages * t.sequence_mean(t.ratio)


def reads_more(t):
    return custom(t) * t.extra("weights") + t.ref_logprobs * t.ratio, {"ratio": t.ratio}


def packed(x, b, **options):
    flat = [y.flatten() for y in (x, b.old, b.advantages, b.mask)]
    bounds = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    return flatten(rlfuse.policy_loss(*flat, cu_seqlens=bounds, **options))


def centering(h):
    return rlfuse.ScoreCentering(h.targets[..., None], h.tokens.old[..., None] - 1)


def twin_td(x, b):
    twins = [torch.stack([y.flatten(), 2 * y.flatten()]) for y in (x, b.ref)]
    options = {"terminated": b.weights.flatten() > 1, "next_logprobs": b.old.flatten()}
    rewards, mask = b.advantages.flatten(), b.mask.flatten()
    return flatten(rlfuse.twin_td_loss(*twins, rewards, mask, alpha=b.weights[0, 0], **options))


def both(scores):
    return [scores.logprobs, scores.entropy]


def taught(x, h):
    """Top-k distillation, and the student's own top log-probs."""
    ids = torch.stack([h.targets % 16, h.targets % 5 - 1], -1)
    out = rlfuse.linear_logprobs(x, h.weight, h.targets, h.tokens.mask, score_ids=ids, top_k=2)
    teacher = torch.stack([h.tokens.old - 1, h.tokens.old - 2], -1)
    return [
        *flatten(rlfuse.topk_distill_loss(out.scored, ids, teacher, out.mask)),
        out.top_logprobs,
    ]


# Functions of a `[B, T]` or `[B, T, H]` leaf and a HeadBatch.
TOKEN_OPS = {
    "policy_loss": lambda x, h: flatten(
        rlfuse.policy_loss(
            x,
            h.tokens.old,
            h.tokens.advantages,
            h.tokens.mask,
            ref_logprobs=h.tokens.ref,
            kl=rlfuse.KLPenalty(coef=0.1),
            objective=rlfuse.PPO(dual_clip=3.0),
            denominator=h.tokens.mask.sum(),
        )
    ),
    "packed": lambda x, h: packed(x, h.tokens, objective=rlfuse.GSPO(), reduction="none"),
    "custom": lambda x, h: flatten(
        rlfuse.policy_loss(x, h.tokens.old, h.tokens.rewards, objective=custom)
    ),
    "packed custom": lambda x, h: packed(
        x,
        h.tokens,
        objective=reads_more,
        ref_logprobs=h.tokens.ref.flatten(),
        extras={"weights": h.tokens.weights[:, :1]},
    ),
    "tensor clips": lambda x, h: packed(
        x, h.tokens, objective=rlfuse.PPO(clip_high=h.tokens.weights[:, :1] / 4)
    ),
    "centered": lambda x, h: flatten(
        rlfuse.policy_loss(
            x, h.tokens.old, h.tokens.rewards, centering=centering(h), scored=x[..., None] - 1
        )
    ),
    "token_kl": lambda x, h: [rlfuse.token_kl(x, h.tokens.ref, h.tokens.mask)],
    "value_loss": lambda x, h: flatten(
        rlfuse.value_loss(x, h.tokens.ref, old_values=h.tokens.old, clip=0.2)
    ),
    "twin_td_loss": lambda x, h: twin_td(x, h.tokens),
    "adpo_loss": lambda x, h: flatten(
        rlfuse.adpo_loss(x, h.tokens.old, h.tokens.rewards, h.tokens.groups * 0, objective=ADPO)
    ),
}
VOCABULARY_OPS = {
    "token_logprobs": lambda x, h: both(
        rlfuse.token_logprobs(
            x[:, 1:], h.targets[:, 1:] % 16, h.tokens.mask[:, 1:], entropy=True, softcap=9.0
        )
    ),
    "inplace": lambda x, h: [
        (
            out := rlfuse.token_logprobs(x * 2, h.targets % 16, inplace_backward=True, top_k=2)
        ).logprobs,
        out.top_logprobs,
    ],
    "full_kl": lambda x, h: [rlfuse.full_kl(x, h.hidden.flip(2), h.tokens.mask)],
}
LINEAR_OPS = {
    "linear_logprobs": lambda x, h: both(
        rlfuse.linear_logprobs(x, h.weight, h.targets, h.tokens.mask, bias=h.bias, entropy=True)
    ),
    "linear_logprobs chosen": taught,
    "linear_cross_entropy": lambda x, h: flatten(
        rlfuse.linear_cross_entropy(x, h.weight, h.targets, h.tokens.mask, ignore_index=3)
    ),
    "linear_distill_loss": lambda x, h: flatten(
        rlfuse.linear_distill_loss(x, h.weight, h.hidden.flip(2), h.weight, h.tokens.mask)
    ),
    "linear_policy_loss": lambda x, h: flatten(
        rlfuse.linear_policy_loss(
            x, h.weight, h.targets, h.tokens.old, h.tokens.rewards, h.tokens.mask
        )
    ),
    "linear centered": lambda x, h: flatten(
        rlfuse.linear_policy_loss(
            x, h.weight, h.targets, h.tokens.old, h.tokens.rewards, centering=centering(h)
        )
    ),
    "linear_adpo_loss": lambda x, h: flatten(
        rlfuse.linear_adpo_loss(x, h.weight, h.targets, None, h.tokens.rewards, 3)
    ),
}
CONSTANT_OPS = {
    "group_advantages": lambda x, h: [
        rlfuse.group_advantages(x[:, 0], h.tokens.groups * 0),
        rlfuse.group_advantages(x[:, 0], 2),
    ],
    "robust_weights": lambda x, h: [rlfuse.robust_weights(x[:, 0], h.tokens.groups)],
    "gae": lambda x, h: rlfuse.gae(x, h.tokens.ref, h.tokens.mask, gamma=0.9),
    "shaping": lambda x, h: [
        rlfuse.masked_whiten(x, h.tokens.mask),
        rlfuse.kl_penalized_rewards(h.tokens.rewards, x, h.tokens.ref, h.tokens.mask, kl=KL),
        rlfuse.importance_weights(x, h.tokens.old, h.tokens.mask).weights,
    ],
}
DIFFERENTIABLE = TOKEN_OPS | VOCABULARY_OPS | LINEAR_OPS
OPS = DIFFERENTIABLE | CONSTANT_OPS


def leaf_of(name, h):
    return h.hidden if name in VOCABULARY_OPS | LINEAR_OPS else h.tokens.logprobs


def call(name, **shape):
    h = HeadBatch.random(**shape)
    return (lambda x: OPS[name](x, h)), leaf_of(name, h)
