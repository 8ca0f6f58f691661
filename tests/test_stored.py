"""What released versions stored must keep opening. Never regenerate these files: add new ones."""

import asyncio
import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

from rlfuse.agents import RL, Store, TrajectoryAdapter
from rlfuse.config import TrainSection, read_settings
from rlfuse.control import create_enhanced_ppo_trainer, create_sac_trainer, load_policy
from rlfuse.train import fit, run_config
from rlfuse.train._reports._page import write_report
from support.in_process import train_in_folder
from support.runs import learning, metrics_of

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """The later folders were made from `v1`'s model and tasks. Two learners wrote `v2`'s run."""
    for later in ("v1_additions", "v2"):
        shutil.copytree(STORED / later, tmp_path / "v1", dirs_exist_ok=True)
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1", dirs_exist_ok=True))


@pytest.mark.parametrize("name", ["adpo", "ppo", "sac", "grpo", "sharded"])
def test_a_run_goes_on_as_it_would_have(name):
    """Each was stopped after step 2, and `expected.json` has step 3 of the unbroken run."""
    folder = Path(name)
    logged = metrics_of(folder)
    train_in_folder({**read_settings(folder / "config.yaml"), "run.dir": folder})

    *old, new = metrics_of(folder)
    assert old == logged
    files = STORED.glob("*/expected.json")
    (expected,) = filter(None, (json.loads(file.read_text()).get(name) for file in files))
    (step,) = learning([new])
    assert {key: step[key] for key in expected} == pytest.approx(expected, rel=1e-2, abs=1e-4)


def test_an_earlier_checkpoint_the_best_model_and_the_rollouts_open():
    folder = Path("grpo")
    reply = json.loads((folder / "rollouts/val-000001.jsonl").read_text().split("\n")[0])["reply"]
    assert reply in write_report(folder).read_text()
    before = learning(metrics_of(folder))
    (folder / "checkpoint.pt").unlink()
    settings, steps = {**read_settings(folder / "config.yaml"), "run.dir": folder}, []
    train_in_folder(settings, lambda step: steps.append(step.number))
    assert steps == [2, 3]
    assert metrics_of(folder)[1]["reward/mean"] == before[1]["reward/mean"]
    train_in_folder(settings | {"run.dir": "next", "model.path": folder / "best", "train.steps": 1})
    assert len(metrics_of(Path("next"))) == 1


def test_an_enhanced_trainer_keeps_its_cache():
    trainer = create_enhanced_ppo_trainer(2, 2, hidden=[4])
    trainer.load("enhanced.pt")
    assert trainer.cached_reward([1.0, 0.0], 1) == 0.25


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


def test_a_run_keeps_its_dtype_when_the_default_is_another():
    assert run_config({"run.dir": "new"}).model.dtype == "auto"
    assert run_config({"run.dir": "adpo"}).model.dtype == "float32"


def test_a_run_resumes_with_the_keys_of_verl_that_it_ignored():
    theirs = {"data.shuffle": False, "critic.ppo_epochs": 3, "critic.model.path": "./start"}
    train_in_folder({**read_settings("ppo/config.yaml"), "run.dir": "ppo", **theirs})
    assert len(metrics_of(Path("ppo"))) == 3


def test_a_policy_and_a_trainer_act_as_they_did():
    expected = json.loads(Path("expected.json").read_text())
    action = load_policy("policy").act([1.0, 0.0, 0.5])
    assert action == pytest.approx(expected["policy"], abs=1e-5)

    trainer = create_sac_trainer(3, gym.spaces.Box(-2, 2, (1,)), hidden=[4], seed=1)
    trainer.load("trainer.pt")
    assert trainer.act([1.0, 0.0, 0.5], greedy=True) == pytest.approx(expected["trainer"], abs=1e-5)
    assert trainer.get_training_stats()["experiences"] == 8


def test_an_agents_store_opens_whole():
    """Its trainer was killed in the last rollout but one. `expected.json` is what it read then."""

    async def read(store):
        records, trajectories = [], []
        for rollout in await store.query_rollouts():
            spans = await store.query_spans(rollout.rollout_id)
            attempts = await store.query_attempts(rollout.rollout_id)
            records.append([rollout, attempts, spans, await store.get_resources(rollout)])
            trajectories.append(TrajectoryAdapter().adapt(rollout, spans))
        return json.loads(json.dumps(records, default=vars)), trajectories

    with Store("agents/store.db") as store:
        (*ended, running, waiting), (solved, *_) = asyncio.run(read(store))
        retried = asyncio.run(store.dequeue_rollout())
    *were_ended, was_running, was_waiting = json.loads(Path("agents/expected.json").read_text())
    assert (ended, waiting, running[2:]) == (were_ended, was_waiting, was_running[2:])
    assert (was_running[0]["status"], running[0]["status"]) == ("running", "requeuing")
    assert (retried.input, retried.attempt.sequence_id) == (was_running[0]["input"], 2)
    [segment] = solved.segments
    assert (solved.reward, solved.text, segment.tokens) == (1, "4", (1, 5, 7, 2, 6, 9, 2))
    assert segment.logprobs == (0, 0, -0.5, -0.25, 0, -0.5, -0.25)
