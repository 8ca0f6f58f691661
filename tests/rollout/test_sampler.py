import math

import pytest
import torch

from rlfuse.models import score
from rlfuse.rollout._checkpoint import load_model
from rlfuse.rollout._records import Prompt, Sampling
from rlfuse.rollout._sampler import TransformersSampler, kept_probs
from support.tiny_models import (
    VOCAB,
    assert_replayable,
    narrowed,
    save_checkpoint,
    tiny_model,
    tiny_tokenizer,
)

PROMPTS = [Prompt([5, 6, 7, 8, 9, 10, 11], 6, seed=1), Prompt([12, 13], 6, seed=2)]


def sample(model, prompts=PROMPTS, batch_size=64, **sampling):
    sampler = TransformersSampler(model, tiny_tokenizer(), batch_size)
    return sampler.sample(prompts, Sampling(**{"max_new_tokens": 20, **sampling}))


def tokens_of(groups):
    return [completion.tokens for group in groups for completion in group]


def assert_scored_alike(model, prompts, groups, temperature=1.0):
    for prompt, group in zip(prompts, groups, strict=True):
        assert len(group) == prompt.count
        for completion in group:
            ids = torch.tensor([[*prompt.tokens, *completion.tokens]])
            expected = score(model, ids, temperature=temperature).logprobs[0, len(prompt.tokens) :]
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected)


def input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, out: shapes.append(out.shape[:2])
    )
    return shapes


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 4}),
        ("deepseek_v3", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {}),
        ("mamba", {}),
        ("trocr", {"decoder_ffn_dim": 48}),
    ],
)
def test_logprobs_equal_the_learners(family, overrides):
    model = tiny_model(family, **overrides)
    model.generation_config.eos_token_id = list(range(20, 30))  # rows leave the batch one by one
    groups = sample(model, temperature=1.3, top_p=0.95)

    assert len(set(map(len, tokens_of(groups)))) > 2
    assert_scored_alike(model, PROMPTS, groups, temperature=1.3)


def test_the_checkpoints_sampling_defaults_are_ignored_but_both_end_ids_count(tmp_path):
    plain = tiny_model("gpt2")
    plain.generation_config.eos_token_id = [2, 3]
    opinionated = tiny_model("gpt2")  # which has dropout
    opinionated.generation_config.update(
        do_sample=True, top_k=2, temperature=0.1, repetition_penalty=3.0, eos_token_id=[2, 3]
    )
    loaded = load_model(save_checkpoint(tmp_path, opinionated), "cpu")
    prompts = [Prompt([5, 6], 64, seed=0)]
    (group,) = sample(loaded, prompts, max_new_tokens=40)

    assert tokens_of([group]) == tokens_of(sample(plain, prompts, max_new_tokens=40))
    assert {one.tokens[-1] for one in group if not one.truncated} == {2, 3}
    assert not any({2, 3} & set(one.tokens[:-1]) for one in group)
    assert {len(one.tokens) for one in group if one.truncated} == {40}


@pytest.mark.parametrize(
    ("temperature", "narrowing"),
    [(1.0, {}), (0.5, {}), (0.5, {"top_p": 0.6}), (1.0, {"top_k": 9, "top_p": 0.6})],
)
def test_tokens_follow_the_models_distribution(temperature, narrowing, monkeypatch):
    monkeypatch.setattr("rlfuse.rollout._sampler._BLOCK", 8)
    model, count = tiny_model(), 20_000
    logits = model(torch.tensor([[5, 6]])).logits[0, -1]
    expected = count * narrowed(logits / temperature, **narrowing)

    options = {"max_new_tokens": 1, "temperature": temperature, **narrowing}
    drawn = torch.tensor(tokens_of(sample(model, [Prompt([5, 6], count, seed=0)], **options)))
    seen = torch.bincount(drawn[:, 0], minlength=VOCAB)
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize(
    "narrowing", [{"top_p": 0.6}, {"top_k": 7}, {"top_k": 20, "top_p": 0.8}], ids=str
)
def test_the_kept_sets_come_with_the_same_answers(narrowing):
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(20, 30))  # rows leave the batch one by one
    groups = sample(model, temperature=1.3, with_support=True, **narrowing)

    assert len(set(map(len, tokens_of(groups)))) > 2
    assert tokens_of(groups) == tokens_of(sample(model, temperature=1.3, **narrowing))
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for one in group:
            assert_replayable(model, prompt, one, 1.3, **narrowing)


def test_top_k_keeps_ties_and_a_set_of_all_tokens_takes_no_room():
    model = tiny_model()
    model.lm_head.weight.data.zero_()
    (first, *_), _ = sample(model, max_new_tokens=1, top_k=3, with_support=True)
    assert (first.support.sizes.tolist(), first.support.ids.size) == ([0], 0)
    assert first.logprobs == pytest.approx([-math.log(VOCAB)])


@pytest.mark.parametrize("spread", [0.0, 1.0, 3.0, 8.0])
def test_top_p_cuts_a_large_vocabulary_as_a_whole_stable_sort_does(spread):
    logits = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) * spread
    logits[2:] = logits[2:].round()  # ties
    ranked, order = logits.softmax(1).sort(descending=True, stable=True)
    expected = ranked.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < 0.9))
    assert torch.equal(kept_probs(logits, Sampling(max_new_tokens=1, top_p=0.9)), expected)


def test_large_layers_give_the_same_logprobs_and_are_left_as_they_were():
    model = tiny_model(intermediate_size=2048, mlp_bias=True, num_hidden_layers=1)
    prompts = [Prompt(range(10, 90), 3, seed=0)]
    groups = sample(model, prompts, max_new_tokens=4)
    assert not any("forward" in vars(module) for module in model.modules())
    assert_scored_alike(model, prompts, groups)


def test_temperature_zero_is_greedy():
    model = tiny_model()
    expected = model.generate(torch.tensor([[12, 13]]), do_sample=False, max_new_tokens=20)
    assert tokens_of(sample(model, temperature=0))[-1] == expected[0, 2:].tolist()


def test_each_prompt_is_computed_once():
    model = tiny_model()
    shapes = input_shapes(model)
    sample(model, max_new_tokens=2)
    assert shapes == [(1, 7 + 2), (12, 1)]


def test_answers_depend_on_the_seed_and_not_on_batching():
    model = tiny_model()
    together = tokens_of(sample(model))
    assert together == tokens_of(sample(model, batch_size=1))
    assert len(set(map(tuple, together))) == 12
    assert together[6:] != tokens_of(sample(model, [Prompt([12, 13], 6, seed=3)]))


def test_a_stop_text_of_several_tokens_ends_the_answer_and_is_kept():
    model = tiny_model()
    free = max(tokens_of(sample(model)), key=lambda tokens: (min(tokens[:6]) > 3, len(tokens)))
    stop = tiny_tokenizer().decode(free[3:6])
    stopped = [one for group in sample(model, stop=(stop,)) for one in group]
    assert [one.truncated for one in stopped if one.tokens == free[:6]] == [False]


def test_logits_that_are_not_finite_are_an_error():
    model = tiny_model()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ValueError, match="aren't finite"):
        sample(model)


def test_a_model_without_a_cache_is_an_error():
    with pytest.raises(ValueError, match="BertLMHeadModel keeps no transformers cache"):
        sample(tiny_model("bert"))


@pytest.mark.parametrize(
    ("family", "overrides", "prefills"),
    [
        ("llama", {}, [(1, 70 + 2 + 9)]),
        ("gemma2", {"sliding_window": 4}, [(1, 70 + 2 + 9)]),
        ("deepseek_v3", {}, [(1, 69), (3, 10)]),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [(3, 79)]),
        ("mamba", {}, [(1, 70), (1, 79), (1, 72)]),
    ],
)
def test_equal_prompts_and_common_prefixes_are_computed_once(family, overrides, prefills):
    model, common = tiny_model(family, **overrides), list(range(10, 80))
    ends = [[7, 8], [], [5] * 9, [7, 8], []]
    prompts = [Prompt(common + end, 1, seed) for seed, end in enumerate(ends)]
    shapes = input_shapes(model)
    groups = sample(model, prompts, max_new_tokens=6)

    assert [shape for shape in shapes if shape[1] > 1] == prefills
    assert_scored_alike(model, prompts, groups)
    assert tokens_of(groups) == tokens_of(sample(model, prompts, batch_size=1, max_new_tokens=6))


def test_a_batch_is_filled_with_whole_groups_of_any_size():
    model = tiny_model()
    shapes = input_shapes(model)
    prompts = [Prompt([5, 6 + n], count, seed=0) for n, count in enumerate([1, 1, 2, 5, 1])]
    sample(model, prompts, batch_size=4, max_new_tokens=1)
    assert shapes == [(1, 1 + 3), (1, 2), (1, 2)]
    assert sample(model, []) == []


def test_weights_that_are_left_out_are_kept_through_sleep():
    sampler, changed = TransformersSampler(tiny_model(), tiny_tokenizer(), 64), tiny_model()
    name = "model.layers.0.self_attn.q_proj.weight"
    weight = changed.get_parameter(name).data.neg_().numpy()
    sampler.sleep()
    sampler.load_weights({name: weight})
    assert_scored_alike(changed, PROMPTS, sampler.sample(PROMPTS, Sampling(max_new_tokens=4)))
    with pytest.raises(ValueError, match=r"no parameter base_model\.model"):
        sampler.load_weights({f"base_model.{name}": weight})
