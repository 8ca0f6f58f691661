"""Gymnasium runs on the one loop."""

import json
import math
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from rlfuse.control import load_policy
from rlfuse.train._checkpoint import read_state, write_state
from support.control_envs import spec
from support.in_process import make_job, run_here, train_in_folder
from support.runs import PATIENCE, learning, metrics_of, training

SMALL = {"model.hidden": [16], "train.val_episodes": 2, "train.batch_size": 32}
QUICK = {
    "ppo": {"algorithm.epochs": 2},
    "sac": {"algorithm.random_steps": 40, "algorithm.updates_per_step": 0.2},
    "td3": {"algorithm.random_steps": 40, "algorithm.updates_per_step": 0.25},
}


def settings(name, env, **more):
    keys = {key.replace("__", "."): value for key, value in more.items()}
    return {"algorithm.name": name, "env.id": env, **SMALL, **keys}


def brief(name, env, **more):
    """Episodes, and the random steps, end in the middle of training steps."""
    short = {"env.max_episode_steps": 23, "rollout.steps": 31, "rollout.envs": 2, "train.steps": 5}
    return short | QUICK[name] | settings(name, env, **more)


def step(job, worker, learner):
    worker.load_weights(learner.weights())
    experience, summary = job.plan.collect(worker.rollout)
    return summary.metrics, learner.update(experience)


def start(config):
    job = make_job(config)
    return job, job.make_worker(device="cpu"), job.make_learner(device="cpu")


@pytest.mark.parametrize(
    ("name", "env", "more"),
    [
        ("ppo", "CartPole-v1", {}),
        (
            "ppo",
            "Pendulum-v1",
            {"algorithm__name": "robust_grpo", "env__variants": [{"g": 5}, {"g": 15}]},
        ),
        ("sac", "Pendulum-v1", {"algorithm__buffer_size": 50}),
        ("td3", "Pendulum-v1", {}),
    ],
)
def test_a_run_resumed_at_every_step_is_the_unbroken_one(tmp_path, name, env, more):
    config = brief(name, env, **more)
    unbroken, resumed = start(config), start(config)
    for _ in range(6):
        assert step(*resumed) == (expected := step(*unbroken))
        assert math.isfinite(expected[0]["reward/mean"])
        unbroken[0].plan.validate(unbroken[1].rollout)
        states = {"plan": resumed[0].plan.state_dict(), "learner": resumed[2].state_dict()}
        write_state(tmp_path / "state", states)
        resumed, states = start(config), read_state(tmp_path / "state")
        resumed[0].plan.load_state_dict(states["plan"])
        resumed[2].load_state_dict(states["learner"])
    assert expected[1].grad_norm > 0


def test_a_run_folder_resumes_and_its_model_acts_outside_the_trainer(tmp_path):
    def metrics(folder):
        lines = (tmp_path / folder / "metrics.jsonl").read_text().splitlines()
        names = ("step", "env_steps", "reward/mean", "loss", "grad_norm", "replay_size")
        return [[json.loads(line)[name] for name in names] for line in lines]

    config = brief("sac", "Pendulum-v1")
    for folder, steps in [("whole", 5), ("parts", 3), ("parts", 5)]:
        train_in_folder(config | {"run.dir": str(tmp_path / folder), "train.steps": steps})
    assert metrics("parts") == metrics("whole")
    assert metrics("whole")[-1][:2] == [5, 155]

    # Nothing says which algorithm trained it, or how wide it is.
    model = tmp_path / "whole/model"
    job = make_job({"env.id": "Pendulum-v1", "model.path": str(model), "train.val_episodes": 1})
    [attempt] = job.plan.validate(job.make_worker(device="cpu").rollout).attempts
    env, policy, total = gym.make("Pendulum-v1"), load_policy(model), 0
    state, _ = env.reset(seed=int(attempt.prompt.split()[-1]))
    for _ in range(200):
        state, reward, *_ = env.step(policy.act(state))
        total += reward
    assert total == attempt.reward

    warm = make_job(config | {"model.path": str(model)}).make_learner(device="cpu")
    np.testing.assert_equal(warm.weights(), policy._weights)
    with pytest.raises(ValueError, match="has a policy with family sac, but this one needs ppo"):
        job.make_learner(device="cpu")
    with pytest.raises(ValueError, match=r"has a policy for .* but CartPole-v1 has"):
        make_job({"env.id": "CartPole-v1", "model.path": str(model)})


@pytest.mark.slow
def test_two_workers_of_which_one_is_killed_give_the_run_of_one(tmp_path):
    config = brief("sac", "Pendulum-v1", train__steps=200)
    with training(config | {"rollout.workers": 2, "run.dir": "run"}, tmp_path / "log") as run:
        run.until(lambda: len(metrics_of(tmp_path / "run")) >= 3)
        with run.paused():
            run.actors("Worker")[0].kill()
        assert run.process.wait(PATIENCE) == 0, run.output()
    logged = metrics_of(tmp_path / "run")
    assert logged[-1]["restarts"] == 1
    assert learning(logged) == learning(run_here(make_job(config)).metrics)


def test_a_request_may_be_repeated_on_a_worker_that_has_moved_on():
    job, worker, learner = start(brief("ppo", "CartPole-v1"))
    step(job, worker, learner)
    before = job.plan.state_dict()
    first, _ = job.plan.collect(worker.rollout)
    job.plan.load_state_dict(before)
    again, _ = job.plan.collect(worker.rollout)
    np.testing.assert_equal(*([one.transitions for one in chunks] for chunks in (first, again)))


def test_validation_tries_each_start_greedily_or_several_times_at_random():
    job, worker, _ = start(brief("sac", "Pendulum-v1", env__variants=[{"g": 0}, {"g": 20}]))
    greedy, sampled = job.plan.validate(worker.rollout), job.plan.validate(worker.rollout, 3)
    assert greedy == job.plan.validate(worker.rollout)
    assert [one.group for one in greedy.attempts] == [0, 1, 2, 3]
    assert [one.group for one in sampled.attempts] == sorted([0, 1, 2, 3] * 3)
    assert len({one.reward for one in [*greedy.attempts, *sampled.attempts]}) == 16
    means = [np.mean([one.reward for one in greedy.attempts[v::2]]) for v in (0, 1)]
    assert [greedy.metrics[f"reward/variant_{v}"] for v in (0, 1)] == pytest.approx(means)
    assert greedy.metrics["reward/worst"] == pytest.approx(min(means))


@pytest.mark.parametrize(
    ("more", "terminal"),
    [({"env__max_episode_steps": 3}, False), ({"env__kwargs": {"ends_after": 3}}, True)],
)
def test_a_time_limit_is_told_from_a_terminal_state(more, terminal):
    job, worker, _ = start(settings("ppo", spec("Treadmill"), rollout__steps=5, **more))
    [chunk], summary = job.plan.collect(worker.rollout)
    steps = chunk.transitions
    assert steps.states[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert steps.next_states[:, 0].tolist() == [1, 2, 3, 1, 2]
    assert steps.terminated.tolist() == [False, False, terminal, False, False]
    assert steps.cut.tolist() == [False, False, True, False, True]
    assert [(one.reward, one.truncated) for one in summary.attempts] == [(3, not terminal)]


def test_an_endless_environment_gets_a_time_limit_and_a_reward_at_every_step():
    job, worker, _ = start(settings("ppo", spec("Treadmill"), rollout__steps=400))
    rewards = [job.plan.collect(worker.rollout)[1].reward for _ in range(4)]
    assert rewards == [400, 800, 1000, 1000]


@pytest.mark.parametrize("name", QUICK)
def test_learns_an_action_far_from_the_unit_range(name):
    config = settings(
        name,
        spec("Aim"),
        env__kwargs={"low": 10, "high": 14, "target": 13},
        train__steps=8,
        rollout__steps=40,
        train__lr=0.01 if name == "ppo" else 0.001,
        train__critic_lr=0.01,
        model__hidden=[16] if name == "ppo" else [32, 32],
    )
    if name != "ppo":
        config["algorithm.random_steps"] = 80
    if name == "sac":
        config["algorithm.alpha"] = 0.05
    run = run_here(make_job(config))
    assert run.before.reward < -0.3
    assert run.after.reward > -0.1


def test_the_robust_form_raises_the_worst_variants_return():
    """The best mean is at action 0, for returns of 5 and -1. Weights 1:3 move it toward -1."""
    config = settings(
        "ppo",
        spec("Aim"),
        env__variants=[{"target": 1, "bonus": 6}, {"target": -1}],
        algorithm__epochs=2,
        rollout__steps=512,
        train__steps=12,
        train__lr=0.002,
        train__batch_size=128,
    )
    robust = config | {"algorithm.name": "robust_grpo", "algorithm.robustness_coef": 1.0}
    plain, lifted = (run_here(make_job(one)).after.metrics for one in (config, robust))
    assert lifted["reward/worst"] == lifted["reward/variant_1"]
    assert plain["reward/worst"] < -0.7
    assert lifted["reward/worst"] > -0.45


def odd(**kwargs):
    return {"env.id": spec("Odd"), "env.kwargs": kwargs}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"algorithm.name": "sac"}, "give env.id"),
        ({"env.id": "Pendulum-v77"}, "can't make Pendulum-v77"),
        ({"env.id": "Pendulum-v1", "env.kwargs.gravity": 1}, "can't make .*gravity"),
        ({"env.id": spec("nothing")}, "must return a gymnasium.Env, got NoneType"),
        ({"env.id": "FrozenLake-v1"}, r"observation space Discrete\(16\) isn't supported"),
        (odd(observations="image"), "observation space .* isn't supported"),
        (odd(actions="multi"), "must be Discrete, or a Box of floats"),
        (odd(actions="integers"), "must be Discrete, or a Box of floats"),
        (odd(actions="unbounded"), "needs a finite range"),
        (odd() | {"env.variants": [{}, {"actions": "wide"}]}, "must have the same spaces"),
        (odd() | {"env.variants": [1, 2]}, "env.variants can't be .1, 2.: .* dictionary"),
        ({"env.id": "CartPole-v1", "algorithm.name": "td3"}, "td3 needs continuous actions"),
        (odd() | {"algorithm.name": "grpo"}, "algorithm.name must be ppo, robust_grpo, sac or td3"),
        (odd() | {"algorithm.name": "robust_grpo"}, "give two or more"),
        (odd() | {"algorithm.tau": 0.1}, "algorithm.tau is for sac and td3, not ppo"),
        (odd() | {"model.hidden": [0]}, "model.hidden must be widths"),
        (odd() | {"model.path": "nowhere"}, "has no policy.pt"),
        (odd() | {"rollout.workers": 2}, "raise rollout.envs"),
        (odd() | {"rollout.envs": 3, "rollout.steps": 2}, "at least the 3 copies"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(config, message):
    with pytest.raises(ValueError, match=message):
        make_job(config)


def test_an_environment_that_gives_nan_stops_the_run():
    job = make_job(settings("ppo", spec("Treadmill"), env__kwargs={"reward": math.nan}))
    with pytest.raises(ValueError, match=r"Treadmill: .*reward must be finite, got nan"):
        run_here(job)


def test_without_gymnasium_the_error_names_the_extra():
    code = "import sys; sys.modules['gymnasium'] = None; import rlfuse.control"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert "install rlfuse[control]" in done.stderr
