import re
from pathlib import Path

import pytest

from rlfuse.train._settings import _TYPES, build_config, read_settings


def config(*words, source=None):
    return build_config(read_settings(source, words))


def test_words_override_the_file_which_overrides_the_defaults(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("train:\n  lr: 3e-6\n  steps: 7\nrun:\nreward:\n  kwargs: {a: 1, b: {c: 2}}\n")
    result = config("train.steps=9", "reward.kwargs.a=0.5", source=path)
    assert (result.train.lr, result.train.steps, result.train.prompts_per_step) == (3e-6, 9, 4)
    assert result.reward.kwargs == {"a": 0.5, "b": {"c": 2}}


def test_a_dict_may_be_nested_or_dotted_and_hold_paths():
    result = config(source={"train": {"steps": 3}, "run.dir": Path("out")})
    assert (result.train.steps, result.run.dir) == (3, "out")


def test_text_stays_text():
    assert config("run.dir=007").run.dir == "007"
    assert config("data.train=a=b: #1.jsonl").data.train == "a=b: #1.jsonl"
    assert config("rollout.stop=Question:").rollout.stop == ["Question:"]
    assert config('rollout.stop=["\\n\\n", </a>]').rollout.stop == ["\n\n", "</a>"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.step=3", "unknown key train.step; did you mean train.steps?"),
        ("lr=1", "did you mean train.lr?"),
        ("train.temperature=1", "did you mean rollout.temperature?"),
        ("run.colour=red", "the keys are run.dir, run.seed"),
        ("train=3", "the keys are train.steps"),
        ("train.steps", "expected key=value"),
        ("train.steps=many", "train.steps can't be 'many'"),
        ("train.steps=2.5", "train.steps can't be 2.5"),
        ("train.steps=", "train.steps can't be None"),
        ("train.steps=[", "train.steps can't be '['"),
        ("train.steps=0", "train.steps must be at least 1, got 0"),
        ("train.lr=nan", "train.lr must be above 0"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("rollout.top_p=1.5", "rollout.top_p must be above 0 and at most 1"),
        ("rollout.stop=", "rollout.stop must be a list of texts"),
        ("algorithm.name=ppo", "algorithm.name must be grpo or adpo, got 'ppo'"),
        ("algorithm.tau=0.5", "algorithm.tau needs algorithm.name=adpo"),
        ("algorithm.num_generations=1", "must be at least 2"),
        ("reward.kwargs=3", "reward.kwargs can't be 3"),
        ("model.path=${nowhere}", "model.path"),
    ],
)
def test_a_bad_setting_is_explained(word, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        config(word)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "doesn't exist"), ("a: [", "isn't a YAML config"), ("- a", "not a list")],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"config.yaml.* {message}"):
        config(source=tmp_path / "config.yaml")


def test_the_manual_lists_exactly_the_keys_that_exist():
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert set(
        re.findall(r"^\| `(\w+\.\w+)` \|", manual.split("## Keys")[1].split("## Tasks")[0], re.M)
    ) == set(_TYPES)


def test_the_example_config_is_valid():
    result = config(source=Path(__file__).parents[2] / "examples" / "gsm8k.yaml")
    assert (result.reward.name, result.train.lr) == ("gsm8k", 3e-6)
