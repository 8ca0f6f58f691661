from dataclasses import asdict
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from rlfuse import ops
from rlfuse.config import (
    ALGORITHMS,
    FLASH,
    ModelSection,
    build_config,
    read_settings,
)
from rlfuse.data import Task
from rlfuse.rollout import _checkpoint
from rlfuse.train import domain_of
from support.tiny_models import tiny_model


def configured(words):
    return build_config(read_settings(None, [f"algorithm.{word}" for word in words.split()]))


@pytest.mark.parametrize(
    "words",
    [
        *(f"name={name}" for name in ALGORITHMS if name != "distill"),
        "name=distill teacher=other distill_loss=exact num_generations=1",
        "name=ppo num_generations=1 kl_coef=0.1 kl_in_reward=true value_clip=inf",
        "name=dapo objective=dro objective_kwargs.beta=0.1 dynamic_sampling=false",
    ],
)
def test_a_resolved_config_resolves_to_itself(words):
    resolved = configured(words).algorithm
    assert build_config(read_settings({"algorithm": asdict(resolved)})).algorithm == resolved
    assert resolved.dynamic_sampling == (words == "name=dapo")


def test_adpos_keys_at_their_defaults_go_with_any_algorithm():
    released = {**asdict(ops.ADPO()), "anchor_update_mode": "on_policy", "ema_alpha": 0.99}
    settings = {"algorithm": {"name": "grpo", "kl_threshold": 0.1, **released}}
    assert build_config(read_settings(settings)).algorithm == configured("").algorithm


@pytest.mark.parametrize(("before", "after"), [("grpo", "adpo"), ("adpo", "grpo")])
def test_a_saved_config_runs_under_the_other_released_name(before, after):
    saved = asdict(configured(f"name={before}").algorithm) | {"name": after}
    renamed = build_config(read_settings({"algorithm": saved}))
    assert renamed.algorithm == configured(f"name={after}").algorithm


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tau=0.5", "tau needs algorithm.name=adpo"),
        ("use_q_centering=false", "use_q_centering needs algorithm.name=adpo"),
        ("name=adpo clip_low=0.1", "clip_low doesn't apply to adpo"),
        ("name=adpo objective=gspo", "objective doesn't apply to adpo"),
        ("name=adpo beta_anchor_kl=0.1", "beta_anchor_kl needs an anchor"),
        (
            "name=adpo drop_all_failed_prompts=true kl_coef=1 kl_in_reward=true",
            "kl_in_reward would",
        ),
        ("gamma=0.9", "gamma needs a critic"),
        ("kl_in_reward=true", "kl_in_reward needs algorithm.kl_coef"),
        ("robustness_coef=1", "robustness_coef needs"),
        ("max_sampling_rounds=2", "max_sampling_rounds needs"),
        ("target_kl=0.1", "target_kl needs algorithm.epochs"),
        ("num_generations=1", "num_generations must be at least 2"),
        ("name=gspo dual_clip=3", "dual_clip isn't an option of the objective gspo"),
        ("keep_reference=true", "keep_reference needs algorithm.objective=file.py"),
        ("dual_clip=0.5", "dual_clip must be"),
        ("objective=pop", "objective must be ppo, gspo, .* or file.py:name"),
        ("objective=dro", "objective_kwargs don't suit dro: missing .* 'beta'"),
        ("objective=sapo objective_kwargs.tau=1", "objective_kwargs .* it takes tau_pos, tau_neg"),
        ("objective=sapo objective_kwargs.tau_pos=-1", "objective_kwargs.tau_pos must be"),
        ("objective_kwargs.clip_low=0.1", "objective_kwargs.clip_low must be given as algorithm"),
        ("objective=absent.py:f", "objective: the objective file .*absent.py doesn't exist"),
        ("advantage=own.py:of_tokens", r"advantage: .* can't be called with \(rewards, groups\)"),
        ("objective=own.py:NUMBER", "objective: .* isn't a function"),
    ],
)
def test_a_key_that_cannot_work_is_refused(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("NUMBER = 1\ndef of_tokens(tokens): ...")
    with pytest.raises(ValueError, match=f"^algorithm.{message}"):
        configured(words)


def test_a_users_function_is_named_for_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("def loss(tokens): ...")
    assert configured("objective=own.py:loss").algorithm.objective == f"{tmp_path}/own.py:loss"


def test_a_tasks_domain_is_any_column():
    task = Task(prompt=(), source="sums", extra={"meta": {"level": 0}, "a.b": [1]})
    keys = ("data_source", "meta.level", "a.b")
    assert [domain_of(task, key) for key in keys] == ["sums", "0", "[1]"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_alpha": 4}, "lora_alpha needs model.lora_rank"),
        ({"lora_targets": ["q_proj"]}, "lora_targets needs model.lora_rank"),
        ({"attention": FLASH, "dtype": "float32"}, "needs model.dtype=bfloat16"),
        pytest.param(
            {"attention": FLASH, "dtype": "bfloat16"},
            r"rlfuse\[flash\]",
            marks=pytest.mark.skipif(bool(find_spec("flash_attn")), reason="it is installed"),
        ),
    ],
)
def test_a_model_key_that_cannot_work_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        build_config(read_settings({"model": keys}))


@pytest.mark.parametrize(
    ("installed", "dtype", "device", "expected"),
    [
        (True, "bfloat16", "cuda", FLASH),
        (False, "bfloat16", "cuda", "sdpa"),
        (True, "float32", "cuda", "sdpa"),
        (True, "bfloat16", "cpu", "sdpa"),
    ],
)
def test_flash_attention_is_chosen_where_it_can_run(
    monkeypatch, installed, dtype, device, expected
):
    monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: installed)
    config = SimpleNamespace(_attn_implementation="sdpa")
    model = SimpleNamespace(
        config=config,
        _supports_flash_attn=tiny_model()._supports_flash_attn,
        set_attn_implementation=lambda name: setattr(config, "_attn_implementation", name),
    )
    _checkpoint.choose_attention(model, ModelSection(dtype=dtype), device)
    assert config._attn_implementation == expected
