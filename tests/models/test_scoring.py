from functools import partial

import accelerate
import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaForCausalLM

import rlfuse
from rlfuse.models import completion_mask, policy_loss, score
from support.host_batches import assert_sampled
from support.tiny_models import (
    VOCAB,
    assert_same_gradients,
    gradients,
    grouped_batch,
    own_gradients,
    own_scores,
    tiny_model,
)

MODELS = {
    "llama": ("llama", {}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "gemma2, softcap": ("gemma2", {"sliding_window": 4}),
    "cohere, scale": ("cohere", {}),
    "granite, divisor": ("granite", {}),
    "hyperclovax, Granite's key as a factor": ("hyperclovax", {"logits_scaling": 0.25}),
    "gpt2, learned positions": ("gpt2", {}),
    "phi, head bias": ("phi", {}),
    "bloom, no position_ids": ("bloom", {}),
    "bert as a decoder, a head of two layers": ("bert", {"is_decoder": True}),
    "mamba, recurrent": ("mamba", {}),
}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    family, overrides = request.param
    return tiny_model(family, **overrides)


def test_scores_equal_the_models_own(model):
    ids, masks, _, weights = grouped_batch()
    logprobs, entropy = own_scores(model, ids, **masks, temperature=0.7)
    scores = score(model, ids, **masks, temperature=0.7, entropy=True)

    torch.testing.assert_close(scores.logprobs, logprobs)
    torch.testing.assert_close(scores.entropy, entropy)
    assert torch.equal(scores.mask, masks["loss_mask"])
    assert_same_gradients(
        gradients(model, (weights * scores.logprobs + scores.entropy).sum()),
        gradients(model, (weights * logprobs + entropy).sum()),
    )


def test_policy_loss_gradients_equal_the_models_own(model):
    ids, masks, _, advantages = grouped_batch()
    loss = policy_loss(model, ids, None, advantages, **masks).loss
    assert_same_gradients(gradients(model, loss), own_gradients(model, ids, masks, advantages))


def test_per_token_inputs_line_up_and_options_reach_the_op():
    model = tiny_model()
    ids, masks, groups, advantages = grouped_batch()
    logprobs, _ = own_scores(model, ids, **masks, temperature=0.8)
    old, ref = logprobs.detach() + 0.3 * torch.randn(2, *ids.shape)
    options = {
        "objective": rlfuse.PPO(clip_high=0.1),
        "kl": rlfuse.KLPenalty(coef=0.5),
        "ref_logprobs": ref,
        "reduction": "seq-mean-token-mean",
    }
    expected = rlfuse.policy_loss(logprobs, old, advantages, masks["loss_mask"], **options)
    actual = policy_loss(
        model, ids, old, advantages, **masks, groups=groups, temperature=0.8, **options
    )

    assert actual.metrics["clip_fraction"] > 0
    torch.testing.assert_close(actual.loss, expected.loss)
    torch.testing.assert_close(actual.logprobs, logprobs)
    assert_same_gradients(gradients(model, actual.loss), gradients(model, expected.loss))


@pytest.fixture(params=["plain", "groups", "checkpointed"])
def setting(request):
    """A model with a softcap, and the keywords of a left-padded batch."""
    model = tiny_model("gemma2")
    ids, masks, groups, advantages = grouped_batch()
    if request.param == "checkpointed":
        model.train().gradient_checkpointing_enable()
    return model, ids, masks, groups if request.param == "groups" else None, advantages


def test_sets_and_temperatures_line_up_with_the_tokens(setting):
    model, ids, masks, groups, advantages = setting
    live = masks["loss_mask"]
    temperature = (0.5 + torch.rand(ids.shape)) * live
    kept = (torch.rand(*ids.shape, VOCAB) < 0.05).scatter(-1, ids[..., None], True)
    kept[:, -4] = False  # an empty set is the whole vocabulary
    padded = torch.where(kept, torch.arange(VOCAB), -1)
    ragged = padded[kept], torch.nn.functional.pad(kept.sum(-1).flatten().cumsum(0), (1, 0))

    logits = model(ids, attention_mask=masks["attention_mask"]).logits.roll(1, 1)[live]
    left_out = (~kept & kept.any(-1, keepdim=True))[live]
    logits = (logits / temperature[live][:, None]).masked_fill(left_out, -torch.inf)
    expected = torch.distributions.Categorical(logits=logits)
    logprobs = expected.log_prob(ids[live])
    exact = gradients(model, -(advantages.expand_as(ids)[live] * logprobs).mean())

    options = {**masks, "groups": groups, "temperature": temperature}
    for support in (padded, ragged):
        scores = score(model, ids, **options, support=support, entropy=True)
        torch.testing.assert_close(scores.logprobs[live], logprobs)
        torch.testing.assert_close(scores.entropy[live], expected.entropy())
        by_scores = -(advantages * scores.logprobs)[live].mean()
        fused = policy_loss(model, ids, None, advantages, **options, support=support).loss
        for loss in (by_scores, fused):
            assert_same_gradients(gradients(model, loss), exact)


@pytest.mark.parametrize("fused", [False, True], ids=["score", "policy_loss"])
def test_a_sampled_gradient_is_unbiased_and_a_seed_repeats_it(setting, fused):
    model, ids, masks, groups, advantages = setting
    logprobs, _ = own_scores(model, ids, **masks)
    options = {**masks, "groups": groups, "sample_below": 0.5}

    def draw():
        if fused:
            out = policy_loss(model, ids, None, advantages, **options)
            loss = out.loss
        else:
            out = score(model, ids, **options)
            loss = -(advantages * out.logprobs)[out.mask].mean()
        torch.testing.assert_close(out.logprobs, logprobs)
        return gradients(model, loss)

    def seeded():
        torch.manual_seed(1)
        return draw(), torch.rand(())

    # The first call finds the softcap, and runs the model twice.
    torch.testing.assert_close(seeded(), seeded(), rtol=0, atol=0)
    assert_sampled(draw, own_gradients(model, ids, masks, advantages))


def test_without_masks_every_token_but_the_first_is_scored():
    model = tiny_model()
    ids = torch.tensor([[5, 6, 7, 8], [9, 9, 4, 5]])
    expected, _ = own_scores(model, ids, torch.ones_like(ids), torch.ones_like(ids))
    torch.testing.assert_close(score(model, ids).logprobs, expected)


def test_padding_and_first_tokens_score_zero_whatever_they_hold():
    model = tiny_model()
    ids = torch.tensor([[-100, 10**6, 5, 6, 7], [5, 6, 7, -100, -100], [-1] * 5])
    real = (ids > 0) & (ids < 100)
    scores = score(model, ids, attention_mask=real)
    alone = score(model, torch.tensor([[5, 6, 7]])).logprobs[0]

    assert scores.mask.tolist() == [[0, 0, 0, 1, 1], [0, 1, 1, 0, 0], [0] * 5]
    assert not scores.logprobs[~scores.mask].any()
    torch.testing.assert_close(scores.logprobs[0, 2:], alone)
    torch.testing.assert_close(scores.logprobs[1, :3], alone)


@pytest.mark.parametrize("groups", [None, 3])
def test_nothing_live_gives_zero_loss_and_gradients(groups):
    model = tiny_model()
    ids, _, _, advantages = grouped_batch()
    nothing = torch.zeros_like(ids)
    loss = policy_loss(model, ids, None, advantages, loss_mask=nothing, groups=groups).loss
    grads = gradients(model, loss)
    assert loss == 0
    assert len(grads) == len(list(model.parameters()))
    assert not any(grad.any() for grad in grads.values())


def test_full_logits_never_exist():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    model = tiny_model(vocab_size=4096)
    ids = torch.randint(4096, (8, 64))
    with Largest() as largest:
        advantages = torch.ones(8, 1)
        policy_loss(model, ids, None, advantages, loss_mask=None, chunk_bytes=2**19).loss.backward()
    assert 0 < largest.size <= ids.numel() * 4096 / 4


def test_autocast_is_close_to_fp32():
    model = tiny_model("gemma2")
    ids, masks, groups, _ = grouped_batch()
    with torch.autocast("cpu", torch.bfloat16):
        scores = score(model, ids, **masks, groups=groups)
    expected, _ = own_scores(model, ids, **masks)
    torch.testing.assert_close(scores.logprobs, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, backend="eager"),
        partial(accelerate.cpu_offload, execution_device="cpu"),
    ],
    ids=["compiled", "offloaded"],
)
def test_wrapped_models(wrap):
    ids, masks, groups, _ = grouped_batch()
    expected, _ = own_scores(tiny_model("granite"), ids, **masks)
    model = wrap(tiny_model("granite"))
    model(input_ids=ids)
    torch.testing.assert_close(score(model, ids, **masks, groups=groups).logprobs, expected)


def test_the_model_is_unchanged_after_an_error_in_the_op():
    model = tiny_model()
    ids, masks, groups, _ = grouped_batch()
    before = model(ids).logits
    with pytest.raises(ValueError, match="advantages"):
        policy_loss(model, ids, None, torch.ones(2, 2), **masks, groups=groups)
    assert torch.equal(model(ids).logits, before)


def with_changed_logits(change):
    class Unknown(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = change(output.logits)
            return output

    return Unknown(tiny_model().config).eval()


def test_an_unknown_familys_scale_and_softcap_are_measured():
    model = with_changed_logits(lambda logits: 0.7 * torch.tanh(logits * 9))
    ids, masks, _, _ = grouped_batch()
    expected, _ = own_scores(model, ids, **masks)
    torch.testing.assert_close(score(model, ids, **masks).logprobs, expected)


def test_a_softcap_changed_between_calls_is_followed():
    model = tiny_model("gemma2")
    ids, masks, _, _ = grouped_batch()
    for softcap in (2.0, 0.5, None):
        model.config.final_logit_softcapping = softcap
        expected, _ = own_scores(model, ids, **masks)
        torch.testing.assert_close(score(model, ids, **masks).logprobs, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.index_fill(-1, torch.tensor([17]), -torch.inf),
        lambda logits: logits + torch.linspace(0, 0.01, logits.shape[-1]),
        lambda logits: logits.clamp(-30, 30),
        lambda logits: logits[..., :-1],
    ],
    ids=["banned token", "late bias", "hard cap", "trimmed vocabulary"],
)
def test_other_changes_to_the_logits_are_refused(change):
    with pytest.raises(ValueError, match="Unknown changes its logits"):
        score(with_changed_logits(change), grouped_batch()[0])


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
@pytest.mark.parametrize("shared", [False, True])
def test_lora(saved, shared):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        init_lora_weights=False,
        modules_to_save=saved,
    )
    model = peft.get_peft_model(tiny_model("granite"), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5 if parameter.requires_grad else 1)  # the copied head now differs
    ids, masks, groups, advantages = grouped_batch()
    loss = policy_loss(model, ids, None, advantages, **masks, groups=groups if shared else None)
    assert_same_gradients(gradients(model, loss.loss), own_gradients(model, ids, masks, advantages))
    with model.disable_adapter():
        base, _ = own_scores(tiny_model("granite"), ids, **masks)
        torch.testing.assert_close(score(model, ids, **masks).logprobs, base)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj", "lm_head"]), "adapter on its head"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "prompt tuning"),
    ],
)
def test_adapters_that_would_be_ignored_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        score(peft.get_peft_model(tiny_model(), config), grouped_batch()[0])


@pytest.mark.parametrize("shape", [(0,), (101 * 32,)])
def test_a_shard_is_not_taken_for_the_head(shape):
    model = tiny_model()
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(shape))
    with pytest.raises(ValueError, match="shard"):
        score(model, grouped_batch()[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_ids": torch.ones(2, 3)}, TypeError, "input_ids.*float32"),
        ({"input_ids": torch.ones(3).long()}, ValueError, r"input_ids must be \[B, T\]"),
        ({"loss_mask": torch.ones(6, 4)}, ValueError, r"loss_mask.*\[6, 13\], got \[6, 4\]"),
        ({"attention_mask": [[1]]}, TypeError, "attention_mask must be a tensor"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"groups": ["a"]}, ValueError, "groups must have one id for each of the 6 rows"),
        ({"softcap": 30.0}, TypeError, "softcap is taken from the model"),
        ({"model": torch.nn.Linear(2, 2)}, TypeError, "transformers causal model, got Linear"),
        ({"model": tiny_model("bert")}, ValueError, "attends to later tokens"),
        ({"model": tiny_model(is_causal=False)}, ValueError, "attends to later tokens"),
        ({"model": tiny_model().model}, TypeError, "with its head.*LlamaModel"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    ids, masks, _, advantages = grouped_batch()
    good = {"model": tiny_model(), "input_ids": ids, "old_logprobs": None, **masks}
    with pytest.raises(error, match=message):
        policy_loss(**{**good, **arguments}, advantages=advantages)


def test_completion_mask_keeps_the_end_token_when_it_is_also_the_pad():
    assert completion_mask(torch.tensor([5, 2, 2, 2]), 2).tolist() == [1, 1, 0, 0]


def test_completion_mask_ends_at_any_of_the_ids():
    ids = torch.tensor([[5, 3, 6, 2], [2, 5, 5, 5], [5, 6, 7, 8]])
    assert completion_mask(ids, [2, 3]).tolist() == [[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]]


def test_an_objectives_inputs_are_aligned_with_the_ids_and_may_come_from_inference_mode():
    model = tiny_model()
    ids, masks, groups, _ = grouped_batch()
    logprobs, entropy = own_scores(model, ids, **masks)
    live, by_row, ref = logprobs != 0, torch.randn(len(ids)), -torch.rand(ids.shape)
    losses = by_row[:, None] * entropy * logprobs + (logprobs - ref) ** 2 * (ids % 3)
    with torch.inference_mode():
        ids, by_row, ref = ids.clone(), by_row.clone(), ref.clone()
        options = {name: mask.clone() for name, mask in masks.items()} | {"groups": groups}

    def objective(t):
        pull = (t.logprobs - t.ref_logprobs) ** 2 * t.extra("kind")
        return t.extra("row") * t.entropy * t.logprobs + pull, {"ref": t.ref_logprobs}

    own = {"objective": objective, "ref_logprobs": ref, "extras": {"row": by_row, "kind": ids % 3}}
    out = policy_loss(model, ids, None, by_row, **own, **options)
    assert_same_gradients(gradients(model, out.loss), gradients(model, losses[live].mean()))
    torch.testing.assert_close(out.metrics["ref"], ref[live].mean())

    clip, old = torch.rand(ids.shape) / 4, logprobs.detach() - 0.1
    out = policy_loss(
        model, ids, old, by_row.abs(), objective=rlfuse.PPO(clip_high=clip), **options
    )
    clipped = (clip < torch.tensor(0.1).expm1())[live].float().mean()
    torch.testing.assert_close(out.metrics["clip_fraction"], clipped)
