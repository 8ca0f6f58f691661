import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from rlfuse.models import TreeDecoder, _decoding
from rlfuse.models._sharing import FAMILIES
from support.tiny_models import VOCAB, tiny_model

PROMPTS = [(5, 6, 7, 8, 9, 10, 11, 12), (5, 6, 7), (13,), (5, 6, 14, 15)]
SOURCES = [0, 1, 1, 2, 1, 1, 1, 3, 0]
WINDOW = {
    "sliding_window": 5,
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"],
}
LATENT = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")


@torch.no_grad()
def decoded_and_own_logits(model, own=None):
    """At each step a row gets a random token, and another one leaves."""
    draws = random.Random(0)
    whole = [list(PROMPTS[source]) for source in SOURCES]
    running, places, logits = list(range(len(whole))), [], []
    decoder = TreeDecoder(model, PROMPTS, SOURCES)
    for step in range(len(whole)):
        places += [(row, len(whole[row]) - 1) for row in running]
        logits.append(decoder.logits)
        if step:
            kept = sorted(draws.sample(range(len(running)), len(running) - 1))
            if not kept:
                break
            running = [running[row] for row in decoder.keep(kept)]
        for row in running:
            whole[row].append(draws.randrange(4, VOCAB))
        decoder.step(torch.tensor([whole[row][-1] for row in running]))
    ids = pad_sequence(list(map(torch.tensor, whole)), batch_first=True)
    expected = (own or model)(input_ids=ids, use_cache=False).logits
    return torch.cat(logits), expected[tuple(zip(*places, strict=True))].float()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in LATENT])
def test_logits_are_the_models_own_as_rows_leave_and_windows_pass(family, monkeypatch):
    monkeypatch.setattr(_decoding, "_LEAST_GROWTH", 3)
    extra = {"scale_attn_by_inverse_layer_idx": True} if family == "gpt2" else {}
    model = tiny_model(family, **WINDOW, **extra)
    assert TreeDecoder.suits(model)
    torch.testing.assert_close(*decoded_and_own_logits(model))


def test_half_precision_is_as_near_to_the_exact_logits_as_the_models_own():
    model, exact = tiny_model("qwen2").bfloat16(), tiny_model("qwen2").bfloat16().double()
    ours, expected = decoded_and_own_logits(model, exact)
    _, own = decoded_and_own_logits(model)
    assert (ours - expected).norm() < 1.5 * (own - expected).norm()


@pytest.mark.parametrize("family", ["deepseek_v3", "bloom"])
def test_latent_attention_and_unknown_families_do_not_suit(family):
    assert not TreeDecoder.suits(tiny_model(family))


def test_keys_stay_where_they_are_with_one_copy_of_a_prompts_and_no_more_than_a_windows():
    decoder = TreeDecoder(tiny_model("qwen2", **WINDOW), [range(4, 100), range(5, 9)], [0, 1] * 8)
    sliding, full = decoder._layers.values()
    addresses = set()
    for rows in range(16, 6, -1):
        decoder.keep(range(1, rows + 1) if rows < 16 else range(rows))
        decoder.step(torch.full([rows], 7))
        addresses.add(tuple(x.data_ptr() for x in (*full.prompts, *full.answers)))
    assert len(addresses) == 1
    assert full.prompts[0].shape == (2, 2, 96, 8)
    assert (sliding.prompts[0].shape, sliding.answers[0].shape) == ((2, 2, 5, 8), (7, 2, 5, 8))
