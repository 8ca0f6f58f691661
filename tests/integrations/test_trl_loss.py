"""Our `_compute_loss` against TRL's, on the same micro-batch."""

import warnings
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import trl
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration
from trl.kernels import ChunkedLogProbFunction

from rlfuse.integrations.trl import GRPOTrainer, _batch, _host
from rlfuse.ops import _linear_policy_loss
from support.host_batches import assert_same, assert_sampled, grid, poisoned, token_batch
from support.tiny_models import (
    VOCAB,
    assert_same_gradients,
    gradients,
    grouped_batch,
    own_scores,
    save_checkpoint,
    tiny_model,
    tiny_tokenizer,
)
from support.trl_runs import make_trainer

LEVELS = ["token", "sequence"]
TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]
VLLM_MODES = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
ENTROPY_BONUS = {"entropy_coef": 0.2, "_entropy_bonus_enabled": True}
OFF_DEFAULT = {
    "epsilon": 0.1,
    "epsilon_high": 0.15,
    "sapo_temperature_pos": 0.7,
    "vespo_k_pos": 0.5,
    "vespo_lambda_neg": 0.7,
    "steps_per_generation": 3,
}


@pytest.fixture(scope="module")
def trainers(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    pair = [
        make_trainer(c, checkpoint, folder, **OFF_DEFAULT) for c in (GRPOTrainer, trl.GRPOTrainer)
    ]
    for trainer in pair:
        trainer.current_gradient_accumulation_steps = 2
    return pair


@pytest.fixture(scope="module")
def inputs(trainers):
    b, generator = token_batch(), torch.Generator().manual_seed(0)
    ids = torch.randint(4, VOCAB, (8, 14), generator=generator)
    ids[:, :5] = ids[torch.arange(8) % 2, :5]
    prompt_mask = (torch.arange(5) >= 2 * (torch.arange(8)[:, None] % 2)).long()
    completion_mask = b.mask.flip(1).cumsum(1).flip(1).sign()
    attention_mask = torch.cat([prompt_mask, completion_mask], 1)
    with torch.no_grad():
        theirs = trainers[1]
        logprobs = theirs._get_per_token_logps_and_entropies(theirs.model, ids, attention_mask, 9)[
            0
        ]
    sampled = logprobs + b.weights.log()
    sampled[0, 1] = torch.nan
    return {
        "prompt_ids": ids[:, :5],
        "prompt_mask": prompt_mask,
        "completion_ids": ids[:, 5:],
        "completion_mask": completion_mask,
        "tool_mask": b.mask.long(),
        "advantages": b.row_advantages[:, 0],
        "num_items_in_batch": torch.tensor(101),
        "old_per_token_logps": logprobs + 0.5 * (b.old - b.logprobs),
        "ref_per_token_logps": logprobs + b.other - b.logprobs,
        "sampling_per_token_logps": sampled,
    }


def run(trainer, inputs, training=True, **options):
    """Options are set on a built trainer, which also lets `use_vllm` run with no vLLM."""
    trainer.model.train(training)
    metrics = trainer._metrics["train" if training else "eval"]
    metrics.clear()
    with ExitStack() as stack:
        for name, value in options.items():
            owner = trainer if hasattr(trainer, name) else trainer.args
            stack.enter_context(patch.object(owner, name, value))
        loss = trainer.compute_loss(trainer.model, inputs)
    return loss.detach(), dict(metrics), gradients(trainer.model, loss)


def assert_agrees(trainers, inputs, **options):
    ours, theirs = (run(trainer, inputs, **options) for trainer in trainers)
    assert_same(ours[:2], theirs[:2], options)
    assert_same_gradients(ours[2], theirs[2])


def on_and_off_policy(inputs):
    return [inputs, {k: v for k, v in inputs.items() if k != "old_per_token_logps"}]


def kind(loss_type, level):
    cap = {"epsilon_high": 1.1} if loss_type == "cispo" else {}
    return {"loss_type": loss_type, "importance_sampling_level": level, **cap}


@pytest.mark.filterwarnings("error:rlfuse")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("loss_type", TYPES)
def test_loss_metrics_and_gradients_agree(trainers, inputs, loss_type, level):
    penalties = [{"training": False}, *grid(beta=[0.3], use_bias_correction_kl=[True, False])]
    for batch in on_and_off_policy(inputs):
        for penalty in penalties:
            assert_agrees(trainers, batch, **kind(loss_type, level), **penalty)


@pytest.mark.filterwarnings("error:rlfuse")
@pytest.mark.parametrize("mode", VLLM_MODES)
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "cispo", "sapo", "vespo"])
def test_vllm_correction(trainers, inputs, loss_type, mode):
    if loss_type == "vespo":  # TRL allows it the token modes only
        mode = mode.replace("sequence", "token")
    options = {
        "use_vllm": True,
        "beta": 0.1,
        "vllm_importance_sampling_mode": mode,
        "vllm_importance_sampling_clip_min": 0.7 if loss_type == "dapo" else None,
        "vllm_importance_sampling_clip_max": 1.3,
    }
    for batch in on_and_off_policy(inputs):
        for level in LEVELS:
            assert_agrees(trainers, batch, **kind(loss_type, level), **options)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "options",
    [{"delta": 1.05}, {"delta": 1.2}, {"loss_type": "cispo", "epsilon_high": 0.9}],
    ids=str,
)
def test_caps(trainers, inputs, options, level):
    assert_agrees(trainers, inputs, importance_sampling_level=level, **options)


def test_per_token_advantages(trainers, inputs):
    batch = inputs | {"advantages": token_batch().token_advantages}
    assert_agrees(trainers, batch)
    with pytest.warns(UserWarning, match="per-token advantages"):
        assert_agrees(trainers, batch, importance_sampling_level="sequence")


@pytest.mark.parametrize("use_vllm", [False, True])
def test_the_default_loss_runs_inside_the_head(trainers, inputs, use_vllm):
    with patch.object(_linear_policy_loss, "_op", wraps=_linear_policy_loss._op) as fused:
        run(trainers[0], inputs, beta=0.1, use_vllm=use_vllm)
    assert fused.call_count == 1


@pytest.mark.filterwarnings("error:rlfuse")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "cispo", "vespo"])
def test_entropy_terms(trainers, inputs, loss_type, level):
    corrected = {"use_vllm": True, "vllm_importance_sampling_mode": "token_mask", "beta": 0.1}
    quantile = {"top_entropy_quantile": 0.8}
    if loss_type == "vespo":  # Its terms are large, and would cancel to their rounding.
        inputs = inputs | {"advantages": -inputs["advantages"].abs()}
    for options in (ENTROPY_BONUS, quantile, ENTROPY_BONUS | quantile | corrected):
        assert_agrees(trainers, inputs, **kind(loss_type, level), **options)


@pytest.mark.filterwarnings("error:rlfuse")
def test_an_fp32_head_on_a_half_precision_model(checkpoint, tmp_path, inputs):
    """Rounding the head's input or weight would move the log-probs by about 1e-2."""
    model = tiny_model(num_hidden_layers=0).bfloat16()
    options = {"cast_lm_head_to_fp32": True, "bf16": True}
    results = []
    for cls in (GRPOTrainer, trl.GRPOTrainer):
        trainer = make_trainer(cls, save_checkpoint(tmp_path, model), tmp_path, **options)
        trainer.current_gradient_accumulation_steps = 2
        with torch.no_grad():
            trainer.model.lm_head.weight.mul_(1.001)
        loss, metrics, found = run(trainer, inputs)
        results.append([loss, metrics, found["lm_head.weight"], token_scores(trainer, inputs)[0]])
    assert_same(*results)


def test_an_objective_reads_the_entropy_the_reference_and_the_batch(trainers, masked):
    """It is TRL's loss with a bonus, and the entropy is the whole vocabulary's."""
    count, gaps = masked["tool_mask"].mul(masked["completion_mask"]).sum(), []
    # TRL's bonus is a mean over the micro-batch's tokens, and its loss one over the generation's.
    bonus = torch.full((8,), 0.2 * 101 / 3 / count)
    batch = on_and_off_policy(masked)[1] | {"bonus": bonus, "untrimmed": torch.ones(8, 20)}

    def objective(t):
        gaps.append(t.ref_logprobs - masked["ref_per_token_logps"] * t.mask)
        losses = -t.advantages * t.ratio * t.extra("untrimmed") - t.extra("bonus") * t.entropy
        return losses, {"own": t.entropy}

    ours = run(trainers[0], batch, beta=0.1, _objective=objective)
    theirs = run(trainers[1], batch, beta=0.1, **ENTROPY_BONUS)
    assert_same([ours[0], ours[1]["objective/own"]], [theirs[0], theirs[1]["entropy"]])
    assert_same_gradients(ours[2], theirs[2])
    assert not gaps[0].any()


@pytest.mark.filterwarnings("error:rlfuse")
def test_a_vision_model_gets_our_head_through_trls_forward(checkpoint, tmp_path, inputs):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision = CLIPVisionConfig(**sizes, num_attention_heads=2, image_size=4, patch_size=4)
    config = LlavaConfig(
        vision_config=vision,
        text_config=tiny_model().config,
        image_token_index=3,
        vision_feature_layer=-1,
    )
    model = LlavaForConditionalGeneration(config)
    batch = inputs | {"pixel_values": torch.randn(8, 3, 4, 4), "num_images": [1] * 8}
    batch["prompt_ids"] = inputs["prompt_ids"].index_fill(1, torch.tensor(3), 3)
    results = []
    for cls in (GRPOTrainer, trl.GRPOTrainer):
        trainer = make_trainer(cls, model, tmp_path, processing_class=tiny_tokenizer())
        trainer.current_gradient_accumulation_steps = 2
        with patch.object(
            ChunkedLogProbFunction, "apply", wraps=ChunkedLogProbFunction.apply
        ) as own:
            results.append(run(trainer, batch))
        assert own.called == (cls is trl.GRPOTrainer)
    assert_same(results[0][:2], results[1][:2])
    assert_same_gradients(results[0][2], results[1][2])


def test_what_is_not_fused_runs_trl_and_says_so_once(trainers, inputs):
    options, reason = {"off_policy_mask_threshold": 0.01}, "off_policy_mask_threshold"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_agrees(trainers, inputs, **options)
    assert sum(f"can't fuse {reason}" in str(w.message) for w in caught) == 1


@pytest.fixture(scope="module")
def masked(trainers, inputs):
    """Sets of many sizes: some repeat an id, and some are empty."""
    generator, ids = torch.Generator().manual_seed(1), inputs["completion_ids"]
    sets = torch.randint(VOCAB, (*ids.shape, 6), generator=generator)
    sets[..., 0], sets[..., 1] = ids, sets[..., 2]
    sets[torch.arange(6) >= torch.randint(7, (*ids.shape, 1), generator=generator)] = -1
    with torch.no_grad():
        over_sets, whole = (
            token_scores(trainers[1], inputs, sampling_mask=x) for x in (sets, None)
        )
    names = "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"
    moved = {name: inputs[name] + over_sets[0] - whole[0] for name in names}
    return inputs | moved | {"sampling_mask": sets}


def token_scores(trainer, inputs, **options):
    ids, mask = (
        torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1)
        for name in ("ids", "mask")
    )
    return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 9, **options)[:2]


@pytest.mark.filterwarnings("error:rlfuse")
@pytest.mark.parametrize(
    "options",
    [{"training": False}, {"use_vllm": True, "beta": 0.3}, kind("grpo", "sequence")],
    ids=str,
)
def test_a_sampling_mask_keeps_trls_meaning(trainers, masked, options):
    for batch in on_and_off_policy(masked):
        assert_agrees(trainers, batch, **options)


def test_a_target_outside_its_set_joins_it(trainers, masked):
    lacking = masked | {"sampling_mask": masked["sampling_mask"][..., 1:]}
    ours, theirs, joined = (*(run(t, lacking) for t in trainers), run(trainers[1], masked))
    assert_same(ours[:2], theirs[:2])
    assert_same_gradients(ours[2], joined[2])
    # TRL's backward leaves the target out of the normalizer that its forward used.
    assert (theirs[2]["lm_head.weight"] - joined[2]["lm_head.weight"]).abs().max() > 1e-3


@pytest.mark.parametrize("options", [ENTROPY_BONUS, {"top_entropy_quantile": 0.55}], ids=str)
def test_entropy_terms_get_the_whole_vocabularys_entropy(trainers, masked, options):
    assert_agrees(trainers, masked, **options)


@pytest.mark.parametrize("entropy", [False, True])
def test_the_body_runs_once_and_the_whole_head_only_for_entropy(trainers, masked, entropy):
    options = {"sampling_mask": masked["sampling_mask"], "compute_entropy": entropy}
    bodies = []
    with (
        trainers[0].model.model.register_forward_hook(lambda *_: bodies.append(1)),
        patch.object(_batch, "linear_logprobs", wraps=_batch.linear_logprobs) as head,
    ):
        ours = token_scores(trainers[0], masked, batch_size=5, **options)
    assert_same(ours, token_scores(trainers[1], masked, **options))
    assert len(bodies) == 2
    assert sum("support" not in call.kwargs for call in head.call_args_list) == 2 * entropy


@pytest.fixture(scope="module")
def sampling(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer = make_trainer(GRPOTrainer, checkpoint, folder, sample_below=0.5, **OFF_DEFAULT)
    trainer.current_gradient_accumulation_steps = 2
    return trainer


@pytest.mark.parametrize("path", ["inside the head", "after the head", "masked, with a bonus"])
def test_sample_below_changes_only_the_gradient(trainers, sampling, inputs, masked, path):
    batch, options = {
        "inside the head": (inputs, {}),
        "after the head": (on_and_off_policy(inputs)[1], {"use_vllm": True}),
        "masked, with a bonus": (masked, ENTROPY_BONUS),
    }[path]
    exact = run(trainers[1], batch, **options)

    def draw():
        ours = run(sampling, batch, **options)
        assert_same(ours[:2], exact[:2])
        return ours[2]

    assert_sampled(draw, exact[2])


def test_trls_own_head_runs_if_it_has_changed(trainers, sampling, inputs, monkeypatch):
    forward = ChunkedLogProbFunction.forward
    monkeypatch.setattr(ChunkedLogProbFunction, "forward", lambda *renamed: forward(*renamed))
    with pytest.warns(UserWarning, match="forward takes .*own head runs.*sample_below is unused"):
        assert_agrees([sampling, trainers[1]], inputs, _is_vlm=True)


def test_a_bad_sample_below_is_refused_before_the_model_loads():
    with pytest.raises(ValueError, match="sample_below must be greater than 0"):
        GRPOTrainer(model=None, sample_below=0)


def test_nan_under_the_mask_is_not_used(trainers, inputs):
    names = "old_per_token_logps", "ref_per_token_logps"
    dirty = inputs | {name: poisoned(inputs[name], inputs["tool_mask"]) for name in names}
    assert_same(run(trainers[0], dirty, beta=0.1), run(trainers[0], inputs, beta=0.1))
    assert run(trainers[1], dirty, beta=0.1)[0].isnan()


def test_left_padding_does_not_shift_learned_positions(tmp_path):
    model, (ids, masks, _, _) = tiny_model("gpt2"), grouped_batch()
    checkpoint = save_checkpoint(tmp_path, model)

    def scores(cls):
        trainer = make_trainer(cls, checkpoint, tmp_path)
        rows = trainer.model.eval(), ids, masks["attention_mask"]
        return trainer._get_per_token_logps_and_entropies(*rows, 4)[0]

    expected = own_scores(model, ids, **masks, temperature=0.8)[0][:, -4:]
    assert_same(scores(GRPOTrainer), expected)
    assert (scores(trl.GRPOTrainer) - expected).abs().max() > 0.1


def test_a_moved_seam_names_the_supported_versions(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.17.1")
    with pytest.raises(ImportError, match=r"supports TRL 1\.20.* 1\.17\.1"):
        _host.check_trl()
    monkeypatch.setattr(trl, "__version__", "9.0.0")
    with pytest.warns(UserWarning, match=r"losses of TRL 1\.20"):
        _host.check_trl()
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", lambda self, batch: None)
    with pytest.raises(ImportError, match=r"supports TRL 1\.20.* 9\.0\.0 .*_compute_loss takes"):
        from rlfuse.integrations.trl import GRPOTrainer  # noqa: F401
