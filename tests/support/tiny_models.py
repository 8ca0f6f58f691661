"""Tiny random transformers models, and the plain computation that ours must equal."""

import math
import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 101

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_LATENT = {
    **_ROUTED,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
}
# Caps and scales are strong enough that leaving one out shows.
_FAMILY = {
    "cohere": {"logit_scale": 0.3},
    "cohere2": {"logit_scale": 0.3},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "ernie4_5": {"head_dim": 8},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.5},
    "gemma3_text": {"head_dim": 8},
    "glm": {"head_dim": 8},
    "glm4": {"head_dim": 8},
    "glm4_moe": _ROUTED,
    "glm4_moe_lite": _LATENT,
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 4.0},
    "minimax_m2": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "ministral": {"head_dim": 8},
    "ministral3": {"head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "seed_oss": {"head_dim": 8},
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}


def tiny_model(family="llama", **overrides):
    torch.manual_seed(0)
    settings = {**_COMMON, **_FAMILY.get(family, {}), **overrides}
    if family == "gemma3":
        settings = {"text_config": {**settings, "head_dim": 8}, "vision_config": _VISION}
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh weights give flat attention and zero biases
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model


def tiny_tokenizer(chat=True):
    """One token per printable character, after <pad> 0, <s> 1, </s> 2 and <end> 3."""
    symbols = ["<pad>", "<s>", "</s>", "<end>", *string.printable[: VOCAB - 4]]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    if chat:
        tokenizer.chat_template = (
            "<s>{% for m in messages %}{{ m.content }}|{% endfor %}"
            "{% if add_generation_prompt %}>{% endif %}"
        )
    return tokenizer


def save_checkpoint(folder, model=None, chat=True):
    (model or tiny_model()).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return str(folder)


def grouped_batch(prompts=(9, 5), answers=(4, 1, 3), seed=0):
    """Left-padded prompts and right-padded answers, with the groups' rows interleaved."""
    generator = torch.Generator().manual_seed(seed)
    start, count = max(prompts), len(prompts) * len(answers)
    ids = torch.randint(4, VOCAB, (count, start + max(answers)), generator=generator)
    groups = torch.arange(count) % len(prompts)
    ids[:, :start] = ids[groups, :start]
    column = torch.arange(ids.shape[1])
    end = start + torch.tensor(answers).repeat_interleave(len(prompts))[:, None]
    real = (column >= start - torch.tensor(prompts)[groups, None]) & (column < end)
    masks = {"attention_mask": real.long(), "loss_mask": real & (column >= start)}
    return ids * real, masks, groups, torch.randn(count, 1, generator=generator)


def branching_batch(scale=1):
    """Rows made of common parts, padded on both sides and with a hole, and their unique tokens.

    They hold a start common to all but one, answers that begin alike, turns that extend each other,
    equal rows and an empty one. Each has its own mask and advantage.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = {"s": 5, "p": 7, "q": 2, "a": 3, "b": 1, "c": 4, "l": 14, "x": 9}
    parts = {}
    for first, (name, size) in enumerate(sizes.items(), 4):
        parts[name] = [first, *torch.randint(4, VOCAB, (size * scale - 1,), generator=generator)]
    names = ["spac", "sql", "spa", "x", "spb", "spacql", "", "spab", "spb", "sqb"]
    rows = [[int(token) for name in row for token in parts[name]] for row in names]
    ids = torch.zeros(len(rows), max(map(len, rows)) + 4, dtype=torch.long)
    for i, row in enumerate(rows):
        ids[i, [j + i % 3 + (j > i) for j in range(len(row))]] = torch.tensor(row).long()
    real = ids != 0
    position, lengths = real.cumsum(1), real.sum(1, keepdim=True)
    chosen = (torch.rand(ids.shape, generator=generator) < 0.6) | (position == lengths)
    masks = {"attention_mask": real.long(), "loss_mask": real & chosen & (position > 1)}
    unique = len({tuple(row[:n]) for row in rows for n in range(1, len(row))})
    return ids, masks, unique, torch.randn(len(rows), 1, generator=generator)


def own_scores(model, ids, attention_mask, loss_mask, temperature=1.0):
    """Log-probs and entropy from the model's own logits, one unpadded row at a time."""
    logprobs, entropy = torch.zeros(ids.shape), torch.zeros(ids.shape)
    for row, real in enumerate(attention_mask):
        columns = real.nonzero()[:, 0]
        if not len(columns):
            continue
        tokens = ids[row, columns]
        logits = model(input_ids=tokens[None]).logits[0, :-1].float()
        distribution = torch.log_softmax(logits / temperature, -1)
        logprobs[row, columns[1:]] = distribution.gather(1, tokens[1:, None])[:, 0]
        entropy[row, columns[1:]] = -(distribution.exp() * distribution).sum(1)
    return logprobs * loss_mask, entropy * loss_mask


def support_mask(support):
    """`[tokens, VOCAB]`"""
    sizes = torch.tensor(support.sizes).long()
    mask = (sizes == 0)[:, None].repeat(1, VOCAB)
    mask[torch.repeat_interleave(sizes), torch.tensor(support.ids).long()] = True
    return mask


def narrowed(logits, top_k=0, top_p=1.0):
    """The distribution that top-k and then top-p leave, in float64."""
    logits = logits.detach().double()
    above = logits[..., None, :] > logits[..., None]
    probs = logits.masked_fill(above.sum(-1) >= (top_k or math.inf), -math.inf).softmax(-1)
    probs = probs * ((above * probs[..., None, :]).sum(-1) < top_p)
    return probs / probs.sum(-1, keepdim=True)


def assert_replayable(model, prompt, completion, temperature=1.0, **narrowing):
    """A completion has the sets that its tokens were drawn from, and their log-probs in them."""
    ids = torch.tensor([[*prompt.tokens, *completion.tokens]])
    logits = model(input_ids=ids).logits[0, len(prompt.tokens) - 1 : -1]
    probs = narrowed(logits / temperature, **narrowing)
    assert completion.support.ids.dtype == "int32"
    assert torch.equal(support_mask(completion.support), probs > 0)
    expected = probs[range(len(probs)), completion.tokens].log().float()
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=2e-4)


def own_gradients(model, ids, masks, advantages):
    """The gradient of the on-policy token-mean loss."""
    logprobs, _ = own_scores(model, ids, **masks)
    return gradients(model, -(advantages * logprobs).sum() / masks["loss_mask"].sum())


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    largest = max(gradient.abs().max() for gradient in expected.values())
    assert largest > 1e-3
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * largest)
