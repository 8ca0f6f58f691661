"""One step, and the saved model, of families that differ from Llama."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from rlfuse.rollout import load_model
from support.in_process import make_job, run_here
from support.tiny_models import VOCAB, save_checkpoint, tiny_model

ROWS = [{"prompt": "abc" * (n + 1), "answer": "1"} for n in range(6)]
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
VISION_LANGUAGE = {
    "qwen2_5_vl": ({"rope_parameters": MROPE}, VISION | {"out_hidden_size": 32}),
    "qwen3_5": (
        {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
        VISION | {"out_hidden_size": 32},
    ),
}


def parity(solution_str, **_):
    return sum(solution_str.encode()) % 7


def job_for(path, **keys):
    settings = {
        "model.path": str(path),
        "rollout.max_new_tokens": 20,
        "algorithm.num_generations": 3,
        "train.prompts_per_step": 3,
        "train.steps": 1,
        "train.lr": 1e-2,
        "reward.workers": 0,
    }
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return make_job(settings | keys, train_data=ROWS, val_data=ROWS[:1], reward=parity)


def one_step(path, **keys):
    run = run_here(job_for(path, **keys))
    assert run.metrics[0]["logprob_gap"] < 1e-3
    assert run.metrics[0]["grad_norm"] > 0
    assert not any("disagree" in note for note in run.steps[0].update.notes)
    return run.learner


def test_router_logits_stay_in_the_saved_config(tmp_path):
    path = save_checkpoint(tmp_path / "moe", tiny_model("qwen3_moe", output_router_logits=True))
    one_step(path).save(tmp_path / "saved")
    assert AutoConfig.from_pretrained(tmp_path / "saved").output_router_logits


@pytest.mark.parametrize(
    ("family", "config"), [("falcon_h1", MAMBA), ("phimoe", {"num_local_experts": 2})]
)
def test_lora_leaves_out_the_layers_that_take_no_adapter(tmp_path, family, config):
    one_step(save_checkpoint(tmp_path, tiny_model(family, **config)), model__lora_rank=4)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    return save_checkpoint(tmp_path_factory.mktemp("phi"), model)


@pytest.mark.parametrize(("answer", "is_long"), [(20, True), (8, False)])
def test_longrope_keeps_to_one_set_of_factors(phi, tmp_path, answer, is_long):
    job = job_for(phi, rollout__max_new_tokens=answer)
    assert ("LongRoPE's long factors" in job.description) == is_long
    learner = one_step(phi, rollout__max_new_tokens=answer, train__lr=1e-12)
    # transformers itself picks the factors by the length of the row.
    ids = torch.arange(4, 44 if is_long else 20)[None]
    expected = load_model(phi, "cpu")(input_ids=ids).logits[:, :16]
    torch.testing.assert_close(learner._policy.model(input_ids=ids[:, :16]).logits, expected)
    learner.save(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters["short_factor"] == [1.0] * 4


def test_long_rope_is_refused_where_it_cannot_hold(phi, tmp_path):
    with pytest.raises(ValueError, match="original_max_position_embeddings=32"):
        job_for(phi, model__long_rope=False)
    with pytest.raises(ValueError, match="long_rope would do nothing"):
        job_for(save_checkpoint(tmp_path), model__long_rope=True)


def test_logprobs_that_disagree_are_explained_once(phi, monkeypatch):
    monkeypatch.setattr("rlfuse.rollout._checkpoint._use_long_rope", lambda model: None)
    first, second = run_here(job_for(phi, train__steps=2)).steps
    (note,) = first.update.notes
    assert "disagree far beyond rounding" in note
    assert "rotary scaling" in note
    assert not second.update.notes


def save_vision_language(folder, family, text, vision):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=vision)
    save_checkpoint(folder, AutoModelForImageTextToText.from_config(config))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 14}')


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_a_vision_language_model_trains_on_text_and_is_saved_whole(tmp_path, family, rank):
    save_vision_language(source := tmp_path / "source", family, *VISION_LANGUAGE[family])
    learner = one_step(source, model__lora_rank=rank, train__weight_decay=0.5)
    learner.save(saved := tmp_path / "saved")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, saved))
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert not [name for name in changed if "visual" in name]
    assert json.loads((saved / "config.json").read_text())["model_type"] == family
    assert (saved / "preprocessor_config.json").read_text() == '{"patch_size": 14}'
    ids = torch.arange(4, 20)[None]
    reloaded = AutoModelForImageTextToText.from_pretrained(saved)
    expected = learner._policy.model(input_ids=ids).logits
    torch.testing.assert_close(reloaded(input_ids=ids).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_that_holds_the_vision_encoder_resumes(tmp_path, monkeypatch, rank):
    save_vision_language(tmp_path, "qwen2_5_vl", *VISION_LANGUAGE["qwen2_5_vl"])
    with monkeypatch.context() as patch:
        patch.setattr("rlfuse.rollout._checkpoint.freeze_encoders", lambda model: model)
        state = one_step(tmp_path, model__lora_rank=rank).state_dict()
    job_for(tmp_path, model__lora_rank=rank).make_learner(device="cpu").load_state_dict(state)
