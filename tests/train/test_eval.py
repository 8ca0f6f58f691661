import json
import re
import sys
from contextlib import closing
from itertools import combinations
from math import inf, nan
from pathlib import Path
from statistics import fmean

import pytest

from rlfuse.cli import main
from rlfuse.config import config_yaml
from rlfuse.train import _actors
from rlfuse.train._eval import pass_at_k, read_eval
from rlfuse.train._job import AttemptSummary
from support.in_process import make_job, run_here
from support.tiny_models import save_checkpoint

# Every key that the first release wrote, with its defaults.
RELEASED_CONFIG = """\
model: {path: gone}
data: {train: arithmetic, val: null, val_size: 3, prompt_key: null, answer_key: null}
algorithm:
  {name: grpo, num_generations: 6, tau: 0.8, beta_reward: 0.5, use_adaptive_tau: true,
   adaptive_tau_alpha: 0.5, adaptive_tau_min: 0.05, beta_anchor_kl: 0.0,
   drop_all_failed_prompts: false, length_normalize: false, anchor_update_mode: on_policy,
   ema_alpha: 0.99, kl_threshold: 0.1}
reward: {name: 'reward.py:odd', kwargs: {}}
rollout: {max_new_tokens: 4, temperature: 1.0, top_p: 1.0, stop: [], workers: 1, batch_size: 64}
train: {steps: 25, prompts_per_step: 4, lr: 1.0e-05, max_grad_norm: 1.0, micro_batch_tokens: 2048}
run: {dir: null, seed: 0}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").write_text(
        "def odd(solution_str, **_):\n    return sum(map(ord, solution_str)) % 2\n"
    )
    folder = tmp_path / "run"
    (folder / "model").mkdir(parents=True)
    (folder / "run.json").write_text('{"format_version": 1, "val_reward_before": 0.0}')
    (folder / "config.yaml").write_text(RELEASED_CONFIG)
    return folder


def by_counting(tasks, k):
    return fmean(fmean(map(any, combinations(passes, k))) for passes in tasks)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(k):
    rewards = [[0, 1, 0, nan, 0.9], [0, 0, inf, 0, 0], [2, 0.7 + 0.2 + 0.1, 0, 1, 0, 0]]
    passes = [[0, 1, 0, 0, 0], [0] * 5, [1, 1, 0, 1, 0, 0]]
    attempts = [AttemptSummary(group=n, reward=r) for n, some in enumerate(rewards) for r in some]
    assert pass_at_k(attempts, k, 1.0) == pytest.approx(by_counting(passes, k), abs=1e-12)


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_released_run_is_scored_and_left_as_it_was(on_ray, run, capsys, request):
    if not on_ray:
        request.getfixturevalue("without_ray")
    save_checkpoint(run / "model")
    before = sorted(run.rglob("*"))
    assert main(["eval", str(run), "eval.output=scores.json"]) == 0
    out = capsys.readouterr().out
    scores = json.loads((run.parent / "scores.json").read_text())

    assert len(scores["greedy"]["attempts"]) == 3
    attempts = scores["sampled"]["attempts"]
    passes = [
        [sum(map(ord, one["answer"])) % 2 for one in attempts if one["group"] == task]
        for task in range(3)
    ]
    assert [len(some) for some in passes] == [6, 6, 6]
    assert 0 < scores["pass@1"] < scores["pass@6"]
    for k in (1, 2, 4, 6):
        assert scores[f"pass@{k}"] == pytest.approx(by_counting(passes, k))
        assert f"pass@{k}   {scores[f'pass@{k}']:.1%}" in out
    assert "on 3 validation tasks x 6 attempts" in out
    assert sorted(run.rglob("*")) == before


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(
        _actors, "workers_on_ray", lambda job: closing(job.make_worker(device="cpu"))
    )


@pytest.mark.usefixtures("without_ray")
def test_a_gymnasium_run_gets_its_validation_again_and_pass_at_k_on_request(run, capsys):
    pytest.importorskip("gymnasium")
    job = make_job(
        {"env.id": "CartPole-v1", "train.steps": 1, "rollout.steps": 64, "train.val_episodes": 2}
    )
    trained = run_here(job)
    (run / "model").rmdir()
    trained.learner.save(run / "model")
    (run / "config.yaml").write_text(config_yaml(job.config))
    capsys.readouterr()

    assert main(["eval", "run"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        f"Greedy:  mean reward {trained.after.reward:.3f} on 2 validation episodes"
    ]
    words = ["eval.samples=3", "eval.threshold=20", "train.val_episodes=4", "eval.output=a.json"]
    assert main(["eval", "run", *words]) == 0
    scores = json.loads((run.parent / "a.json").read_text())
    passes = [one["reward"] >= 20 for one in scores["sampled"]["attempts"]]
    assert len(passes) == 12
    assert 0 < scores["pass@1"] == pytest.approx(fmean(passes))


@pytest.mark.usefixtures("without_ray")
def test_episodes_are_played_against_the_server_that_the_config_starts(run):
    save_checkpoint(run / "model")
    (run / "games.jsonl").write_text('{"prompt": "Play", "item_id": "textcraft_3"}\n')
    server = Path(__file__).parents[1] / "support" / "agentgym_server.py"
    words = [
        *["env.name=textcraft", "env.action_parser=text", "episode.max_turns=2"],
        f"env.server={json.dumps([sys.executable, str(server), '{port}', 'pids'])}",
        *["data.val=run/games.jsonl", "rollout.max_new_tokens=3", "eval.k=2", "eval.output=a.json"],
    ]
    assert main(["eval", "run/model", *words]) == 0
    attempts = json.loads((run.parent / "a.json").read_text())["sampled"]["attempts"]
    assert [one["error"] for one in attempts] == [None, None]
    for one in attempts:
        assert "task 3" in json.dumps(one["transcript"])
        assert [message["role"] for message in one["transcript"]].count("assistant") == 2


def test_keys_override_the_runs_and_a_model_gets_the_defaults(run):
    config, options = read_eval(str(run), ["data.val_size=2", "eval.k=4"])
    assert (config.model.path, config.data.val_size, options.k) == (str(run / "model"), 2, [4])
    assert config.reward.name == "reward.py:odd"
    config, _ = read_eval("some/model", [])
    assert (config.model.path, config.reward.name) == ("some/model", None)


def test_a_run_that_replayed_its_top_p_can_be_sampled_without(run):
    replaying = RELEASED_CONFIG.replace("top_p: 1.0", "top_p: 0.9, replay_support: true")
    (run / "config.yaml").write_text(replaying)
    assert read_eval(str(run), ["rollout.top_p=1"])[0].rollout.top_p == 1
    with pytest.raises(ValueError, match=r"rollout\.replay_support has no effect on rlfuse eval"):
        read_eval(str(run), ["rollout.replay_support=true"])


def test_a_run_is_scored_without_what_only_its_own_machine_had(run, monkeypatch):
    text = RELEASED_CONFIG.replace(
        "{path: gone}", "{attention: flash_attention_2, dtype: bfloat16}"
    )
    text = text.replace("workers: 1", "engine: vllm, tensor_parallel_size: 2, placement: shared")
    text = text.replace("name: grpo", "objective: 'gone.py:loss'")
    (run / "config.yaml").write_text(text + "log: {wandb: true}")
    monkeypatch.setattr("rlfuse.train._eval.find_spec", lambda name: None)
    config, _ = read_eval(str(run), [])
    assert (config.rollout.engine, config.rollout.placement) == ("transformers", "auto")
    assert (config.model.attention, config.algorithm.num_generations) == ("auto", 6)

    monkeypatch.setattr("rlfuse.train._eval.find_spec", lambda name: name == "vllm" or None)
    assert read_eval(str(run), [])[0].rollout.tensor_parallel_size == 2
    assert read_eval(str(run), ["rollout.engine=transformers"])[0].rollout.tensor_parallel_size == 1


def test_a_models_validation_file_is_all_the_data_that_it_needs():
    config, _ = read_eval("some/model", ["data.val_files=[test.csv]"])
    assert config.data.train == config.data.val == "test.csv"


def test_what_a_run_was_given_in_python_is_asked_for(run):
    (run / "run.json").write_text('{"format_version": 1, "objects": ["train_data", "reward"]}')
    with pytest.raises(ValueError, match=r"name them with data\.val"):
        read_eval(str(run), [])
    with pytest.raises(ValueError, match=r"name them with reward\.name"):
        read_eval(str(run), ["data.val=a.csv"])
    assert read_eval(str(run), ["data.val=a.csv", "reward.name=exact"])[0].data.train == "a.csv"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval.sample=2"], "did you mean eval.samples?"),
        (["eval.samples=2", "eval.k=[1,4]"], "eval.k can't be above eval.samples=2, got 4"),
        (["eval.k=0"], "eval.k must be at least 1"),
        (["eval.output=absent/a.json"], "in a folder that exists"),
        (["train.lr=1"], "train.lr has no effect on rlfuse eval"),
        (["data.vall=a"], "did you mean data.val?"),
        ([], "has no model yet"),
    ],
)
def test_a_mistake_is_explained(run, words, message):
    (run / "model").rmdir()
    with pytest.raises(ValueError, match=re.escape(message)):
        read_eval(str(run), words)
