"""What released versions stored must keep opening. Never regenerate these files: add new ones."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

from rlfuse.agents import RL
from rlfuse.config import TrainSection, read_settings
from rlfuse.control import create_sac_trainer, load_policy
from rlfuse.train import fit
from support.in_process import train_in_folder
from support.runs import learning, metrics_of

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1"))


@pytest.mark.parametrize("name", ["adpo", "ppo", "sac"])
def test_a_run_goes_on_as_it_would_have(name):
    """Each was stopped after step 2, and `expected.json` has step 3 of the unbroken run."""
    folder = Path(name)
    logged = metrics_of(folder)
    train_in_folder({**read_settings(folder / "config.yaml"), "run.dir": folder})

    *old, new = metrics_of(folder)
    assert old == logged
    expected = json.loads(Path("expected.json").read_text())[name]
    (step,) = learning([new])
    assert {key: step[key] for key in expected} == pytest.approx(expected, rel=1e-2, abs=1e-4)


def test_a_run_from_before_sampled_gradients_stays_exact(monkeypatch):
    def threshold(settings):
        return fit(settings).config.train.sample_below

    monkeypatch.setattr("rlfuse.train._run.run_job", lambda job: job)
    settings = {**read_settings("adpo/config.yaml"), "run.dir": "adpo"}
    assert threshold(settings | {"run.dir": "new"}) == TrainSection.sample_below
    for steps in (3, 4):  # The first resumption rewrites config.yaml.
        assert threshold(settings) is None
        assert RL({"run.dir": "adpo"})._config.train.sample_below is None
        train_in_folder(settings | {"train.steps": steps})
    with pytest.raises(ValueError, match=r"train\.sample_below=None, not 0\.5"):
        train_in_folder(settings | {"train.sample_below": 0.5})


def test_a_policy_and_a_trainer_act_as_they_did():
    expected = json.loads(Path("expected.json").read_text())
    action = load_policy("policy").act([1.0, 0.0, 0.5])
    assert action == pytest.approx(expected["policy"], abs=1e-5)

    trainer = create_sac_trainer(3, gym.spaces.Box(-2, 2, (1,)), hidden=[4], seed=1)
    trainer.load("trainer.pt")
    assert trainer.act([1.0, 0.0, 0.5], greedy=True) == pytest.approx(expected["trainer"], abs=1e-5)
    assert trainer.get_training_stats()["experiences"] == 8
