"""The documented formulas, written for autograd and sharing no code with the package.

Each works in the dtype of its first argument. Inputs must be clean under the mask.
"""

import contextlib
import math

import torch

import rlfuse


def log_softmax(logits, temperature=1.0, logit_scale=1.0, softcap=None, support=None):
    z = logits * logit_scale
    if softcap is not None:
        z = torch.where(logits == -math.inf, -math.inf, softcap * torch.tanh(z / softcap))
    if support is not None:
        named = (support[..., None] == torch.arange(z.shape[-1])).any(-2)
        z = torch.where(named | ~named.any(-1, keepdim=True), z, -math.inf)
    if isinstance(temperature, torch.Tensor):
        temperature = temperature[..., None].to(z.dtype)
    return torch.log_softmax(z / temperature, -1)


class TooCloseError(Exception):
    """fp32's rounding could move a draw to the next token."""


def clear_seed(function, *leaves):
    """The first seed with which all of the function's draws are the same in fp32 as in fp64."""
    for seed in range(1000):
        torch.manual_seed(seed)
        with contextlib.suppress(TooCloseError):
            function(*(x.detach().double().requires_grad_() for x in leaves))
            return seed
    raise TooCloseError


def sampling_weights(p, targets, threshold, checked):
    """What a systematic sample multiplies each logit's gradient by. Draws as the ops do."""
    start = torch.rand(targets.numel()).view(*targets.shape, 1)
    chances = (p / threshold).clamp(max=1).scatter(-1, targets[..., None], 1)
    small = torch.where(chances < 1, chances, 0).double()
    ends = torch.cat([start.double(), small], -1).cumsum(-1)
    if checked and ((ends - ends.round()).abs() < 5e-6 * ends).any():
        raise TooCloseError
    return torch.where((chances == 1) | (ends.floor().diff() > 0), 1 / chances, 0)


def token_logprobs(logits, targets, mask=None, sample_below=None, **options):
    if sample_below is not None:
        p = log_softmax(logits.detach().double(), **options).exp()
        weights = sampling_weights(p, targets, sample_below, logits.dtype == torch.float64)
        if options.get("support") is not None:
            weights[(options["support"] >= 0).any(-1)] = 1
        logits = logits.clone()
        logits.register_hook(lambda grad: grad * weights.to(grad.dtype))
    log_p = log_softmax(logits, **options)
    logprobs = log_p.gather(-1, targets[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.masked_fill(log_p == -math.inf, 0)).sum(-1)
    return (logprobs, entropy) if mask is None else (logprobs * mask, entropy * mask)


def full_kl(logits, ref_logits, mask, temperature=1.0):
    log_p, log_q = (log_softmax(x, temperature) for x in (logits, ref_logits.to(logits.dtype)))
    return (log_p.exp() * (log_p - log_q).masked_fill(log_p == -math.inf, 0)).sum(-1) * mask


def chosen(logits, targets, mask, score_ids, top_k, **options):
    """Log-probs, entropy, `scored`, `top_logprobs` and `top_ids`."""
    log_p, live = log_softmax(logits, **options), mask[..., None]
    scored = log_p.gather(-1, score_ids.clamp(min=0)).where(live & (score_ids >= 0), 0)
    top, top_ids = log_p.topk(top_k)
    top_ids = top_ids.where(live & (top > -math.inf), -1)
    return *token_logprobs(logits, targets, mask, **options), scored, top.where(live, 0), top_ids


def divergence(log_s, log_t, beta):
    def kl(log_p, log_q):
        return (log_p.exp() * (log_p - log_q).masked_fill(log_p == -math.inf, 0)).sum(-1)

    if beta in (0, 1):
        return kl(log_s, log_t) if beta else kl(log_t, log_s)
    log_m = (beta * log_t.exp() + (1 - beta) * log_s.exp()).clamp(min=1e-37).log()
    return beta * kl(log_t, log_m) + (1 - beta) * kl(log_s, log_m)


def linear_distill_loss(
    hidden, weight, teacher_hidden, teacher_weight, mask, *, bias, teacher_bias, beta=0.5,
    temperature=1.0, teacher_logit_scale=1.0, teacher_softcap=None, targets=None,
    cross_entropy_coef=0, token_weights=1, reduction="token-mean", denominator=None, **softmax,
):  # fmt: skip
    logits = torch.nn.functional.linear(hidden, weight, bias)
    teacher = (x.to(hidden.dtype) for x in (teacher_hidden, teacher_weight, teacher_bias))
    teacher = torch.nn.functional.linear(*teacher)
    log_s = log_softmax(logits, temperature, **softmax)
    log_t = log_softmax(teacher, temperature, teacher_logit_scale, teacher_softcap)
    parts = {
        "divergence": divergence(log_s, log_t, beta),
        "entropy": -(log_s.exp() * log_s).sum(-1),
    }
    losses, logprobs = token_weights * parts["divergence"] * mask, None
    if targets is not None:
        logprobs = token_logprobs(logits, targets, mask, **softmax)[0]
        losses, parts["cross_entropy"] = losses - cross_entropy_coef * logprobs, -logprobs
    metrics = {name: x.detach()[mask].mean() for name, x in parts.items()}
    metrics |= {"live_tokens": mask.sum(), "live_sequences": mask.any(1).sum()}
    if reduction == "seq-mean-token-mean":
        losses = _row_mean(losses, mask)
    count = denominator or metrics["live_tokens" if reduction == "token-mean" else "live_sequences"]
    return rlfuse.Loss(
        loss=losses if reduction == "none" else losses.sum() / count,
        metrics=metrics,
        logprobs=None if logprobs is None else logprobs.detach(),
        entropy=parts["entropy"].detach() * mask,
    )


def _bound(x):
    return math.inf if x is None else x


def _with_slope(value, source):
    """`value`, with `source`'s gradient."""
    return value.detach() + (source - source.detach())


def _row_mean(x, mask):
    return (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


# The cases that the suite runs on every backend.
OBJECTIVES = {
    "ppo": rlfuse.PPO(),
    "dual": rlfuse.PPO(clip_low=0.1, clip_high=0.28, dual_clip=1.4, max_ratio=1.6),
    "capped": rlfuse.PPO(clip_low=None, dual_clip=3.0, max_ratio=1.3),
    "unclipped": rlfuse.PPO(clip_low=None, clip_high=None),
    "gspo": rlfuse.GSPO(),
    "cispo": rlfuse.CISPO(clip_high=0.3),
    "cispo-sequence": rlfuse.CISPO(clip_low=0.02, clip_high=0.03, level="sequence"),
    "mis": rlfuse.MIS(min_ratio=0.8, max_ratio=1.3),
    "sapo": rlfuse.SAPO(),
    "sapo-sequence": rlfuse.SAPO(tau_pos=3.0, tau_neg=7.0, level="sequence"),
    "reinforce": rlfuse.Reinforce(),
    "dro": rlfuse.DRO(beta=0.7),
    "dppo-tv": rlfuse.DPPO(clip_low=0.05, clip_high=0.08, max_ratio=1.3),
    "dppo-kl": rlfuse.DPPO(divergence="kl", clip_low=0.01, clip_high=0.02),
    "gmpo": rlfuse.GMPO(clip_low=0.2, clip_high=0.3),
    "vespo": rlfuse.VESPO(),
}


def objective_loss(o, lp, old, adv, mask):
    """Per-token losses, and the low, high and dual clip flags."""
    d = lp - old
    r = d.clamp(-20, 20).exp()
    if isinstance(o, rlfuse.GSPO):
        o = rlfuse.PPO(clip_low=o.clip_low, clip_high=o.clip_high, level="sequence")
    if getattr(o, "level", "token") == "sequence":
        r = _with_slope(_row_mean(d, mask), lp).clamp(max=10).exp()
    low, high = _bound(getattr(o, "clip_low", None)), _bound(getattr(o, "clip_high", None))
    never = torch.zeros_like(mask)
    match o:
        case rlfuse.PPO():
            free = -adv * r.clamp(max=_bound(o.max_ratio))
            held = -adv * r.clamp(1 - low, 1 + high)
            loss = torch.where(held > free, held, free)
            dual = never if o.dual_clip is None else (adv < 0) & (loss > -adv * o.dual_clip)
            loss = torch.where(dual, -adv * (o.dual_clip or 0), loss)
            return loss, (adv < 0) & (r < 1 - low), (adv > 0) & (r > 1 + high), dual
        case rlfuse.CISPO():
            weight = r.clamp(1 - low, 1 + high).detach()
            return -weight * adv * lp, r < 1 - low, r > 1 + high, never
        case rlfuse.MIS():
            below, above = r < o.min_ratio, r > _bound(o.max_ratio)
            return -r.detach() * adv * lp * ~(below | above), below, above, never
        case rlfuse.SAPO():
            tau = torch.where(adv > 0, lp.new_tensor(o.tau_pos), lp.new_tensor(o.tau_neg))
            return -adv * 4 / tau * torch.sigmoid(tau * (r - 1)), never, never, never
        case rlfuse.Reinforce():
            return -adv * lp, never, never, never
        case rlfuse.DRO():
            return -adv * lp + o.beta * d**2 / 2, never, never, never
        case rlfuse.DPPO():
            p, q = lp.detach().exp(), old.exp()
            distance = (p - q).abs()
            if o.divergence == "kl":
                distance = q * (q / p).log() + (1 - q) * ((1 - q) / (1 - p)).log()
            fell, rose = (
                (adv < 0) & (p < q) & (distance > low),
                (adv > 0) & (p > q) & (distance > high),
            )
            loss = -adv * r.clamp(max=_bound(o.max_ratio)).detach() * lp
            return loss * ~(fell | rose), fell, rose, never
        case rlfuse.GMPO():
            held = torch.where(adv > 0, d.clamp(max=high), d.clamp(min=-low)) * (adv != 0)
            s = _with_slope(_row_mean(held, mask), held).exp()
            return -adv * s, (adv < 0) & (d < -low), (adv > 0) & (d > high), never
        case rlfuse.VESPO():
            w = torch.where(mask, r, 1).prod(1, keepdim=True).detach()
            positive = w**o.k_pos * (o.lambda_pos * (1 - w)).exp()
            negative = w**o.k_neg * (o.lambda_neg * (1 - w)).exp()
            return -torch.where(adv >= 0, positive, negative) * adv * lp, never, never, never
    raise AssertionError(o)


def token_kl(lp, ref, estimator="k3", max_value=None):
    x = ref.to(lp.dtype) - lp
    held = x.clamp(-20, 20)
    estimates = {"k1": -x, "k2": x**2 / 2, "abs": x.abs(), "k3": held.expm1() - held}
    value = estimates[estimator.rstrip("+")].clamp(max=_bound(max_value))
    return _with_slope(value, estimates["k2"]) if estimator.endswith("+") else value


def reduce(x, mask, reduction="token-mean", denominator=None):
    if reduction == "none":
        return x * mask
    total = _row_mean(x, mask).sum() if reduction == "seq-mean-token-mean" else (x * mask).sum()
    if denominator is None:
        denominator = mask.sum() if reduction == "token-mean" else mask.any(1).sum()
    return total / denominator if denominator else total * 0


def policy_loss(
    lp, old, adv, mask, *, objective=None, ref_logprobs=None, kl=None, token_weights=None, **how
):
    old = lp.detach() if old is None else old.to(lp.dtype)
    adv = adv.to(lp.dtype).expand_as(lp)
    loss, low, high, dual = objective_loss(objective or rlfuse.PPO(), lp, old, adv, mask)
    means = {
        "clip_fraction": low | high,
        "clip_fraction_low": low,
        "clip_fraction_high": high,
        "dual_clip_fraction": dual,
        "approx_kl": old - lp,
    }
    if token_weights is not None:
        loss = loss * token_weights.to(lp.dtype)
    if kl is not None:
        means["kl"] = token_kl(lp, ref_logprobs, kl.estimator, kl.max_value)
        if kl.ratio_weighted:
            means["kl"] = means["kl"] * (lp - old).clamp(-20, 20).exp()
        loss = loss + kl.coef * means["kl"]
    metrics = {key: reduce(x.detach().to(lp.dtype), mask) for key, x in means.items()}
    metrics |= {"live_tokens": mask.sum(), "live_sequences": mask.any(1).sum()}
    return rlfuse.Loss(loss=reduce(loss, mask, **how), metrics=metrics)


def linear_policy_loss(
    hidden, weight, targets, old, adv, mask, *, bias=None, entropy_coef=0.0, **options
):
    of_head = ("temperature", "logit_scale", "softcap", "sample_below", "support")
    softmax = {k: options.pop(k) for k in of_head if k in options}
    how = {k: options[k] for k in ("reduction", "denominator") if k in options}
    logits = torch.nn.functional.linear(hidden, weight, bias)
    lp, entropy = token_logprobs(logits, targets, **softmax)
    result = policy_loss(lp, old, adv, mask, **options)
    return rlfuse.Loss(
        loss=result.loss - entropy_coef * reduce(entropy, mask, **how),
        metrics=result.metrics | {"entropy": reduce(entropy.detach(), mask)},
        logprobs=lp.detach() * mask,
        entropy=entropy.detach() * mask,
    )


def value_loss(v, returns, mask, *, old_values=None, clip=None, **how):
    loss = held = (v - returns.to(v.dtype)) ** 2
    if clip is not None:
        old = old_values.to(v.dtype)
        held = (v.clamp(old - clip, old + clip) - returns.to(v.dtype)) ** 2
    metrics = {
        "clip_fraction": reduce((held > loss).to(v.dtype), mask),
        "live_tokens": mask.sum(),
        "live_sequences": mask.any(1).sum(),
    }
    loss = reduce(torch.where(held > loss, held, loss) / 2, mask, **how)
    return rlfuse.Loss(loss=loss, metrics=metrics)


def twin_td_loss(
    values, next_values, rewards, mask, *, gamma, terminated, next_logprobs=None, alpha=None, **how
):
    future = next_values.to(values.dtype).amin(0)
    if alpha is not None:
        future = future - float(alpha) * next_logprobs.to(values.dtype)
    target = rewards.to(values.dtype) + gamma * future * ~terminated
    means = {
        "mean_value": values.mean(0),
        "mean_target": target,
        "td_error": (values - target).abs().mean(0),
    }
    metrics = {name: reduce(x.detach(), mask) for name, x in means.items()}
    metrics |= {"live_tokens": mask.sum(), "live_sequences": mask.sum()}
    return rlfuse.Loss(loss=reduce(((values - target) ** 2).mean(0), mask, **how), metrics=metrics)


def _members(groups, counts):
    ids = groups.tolist()
    return [[i for i, x in enumerate(ids) if x == g and counts[i]] for g in sorted(set(ids))]


def group_advantages(rewards, groups, estimator="grpo", eps=1e-6):
    out = torch.zeros_like(rewards)
    for rows in _members(groups, rewards.isfinite()):
        r, n = rewards[rows], len(rows)
        if n > 1 and r.min() < r.max():
            factors = {"grpo": 1 / (r.std() + eps), "dr_grpo": 1, "rloo": n / (n - 1)}
            out[rows] = (r - r.mean()) * factors[estimator]
    return out


def gae(rewards, values, mask, gamma, lam, next_values=None, terminated=None, truncated=None):
    values = values.to(rewards.dtype)
    out = torch.zeros_like(rewards)
    for b in range(len(rewards)):
        following, trace = 0.0, 0.0
        for t in reversed(mask[b].nonzero()[:, 0].tolist()):
            if next_values is not None:
                following = next_values[b, t].to(rewards.dtype)
            if terminated is not None and terminated[b, t]:
                following, trace = 0.0, 0.0
            if truncated is not None and truncated[b, t]:
                trace = 0.0
            trace = rewards[b, t] + gamma * following - values[b, t] + gamma * lam * trace
            out[b, t], following = trace, values[b, t]
    return out, (out + values) * mask


def adpo_loss(lp, anchor, rewards, groups, mask, *, objective, group_count=None, token_count=None):
    o = objective
    anchor = lp.detach() if anchor is None else anchor.to(lp.dtype)
    rewards = rewards.to(lp.dtype)
    u = _row_mean(lp - anchor, mask)[:, 0] if o.length_normalize else ((lp - anchor) * mask).sum(1)
    total, taus, dropped = lp.sum() * 0, [], 0
    kept = torch.zeros_like(rewards, dtype=torch.bool)
    for rows in _members(groups, rewards.isfinite() & mask.any(1)):
        r = rewards[rows]
        if len(rows) < 2 or (o.drop_all_failed_prompts and (r <= 0).all()):
            dropped += 1
            continue
        z = (r - r.mean()) / (r.std() + 1e-8) * (r.min() < r.max())
        q = torch.softmax(z / o.beta_reward, 0)
        t = o.tau
        if o.use_adaptive_tau:
            uncertainty = torch.special.entr(q).sum().item() / math.log(len(rows))
            t = max(o.adaptive_tau_min, o.tau * (1 - o.adaptive_tau_alpha * uncertainty))
        total = total - (q * torch.log_softmax(u[rows] / t, 0)).sum()
        taus.append(t)
        kept[rows] = True
    tokens = mask & kept[:, None]
    k3 = token_kl(lp, anchor)
    loss = total / (group_count or len(taus) or 1)
    loss = loss + o.beta_anchor_kl * reduce(k3, tokens, denominator=token_count)
    metrics = {
        "loss": loss.detach(),
        "mean_tau": lp.new_tensor(sum(taus) / (len(taus) or 1)),
        "kl_penalty": reduce(k3.detach(), tokens),
        "dropped_prompts": lp.new_tensor(dropped),
        "anchor_kl": (u.detach().abs() * kept).sum() / kept.sum().clamp(min=1),
        "live_tokens": tokens.sum(),
        "live_sequences": kept.sum(),
        "live_groups": lp.new_tensor(len(taus)),
    }
    return rlfuse.Loss(loss=loss, metrics=metrics)
