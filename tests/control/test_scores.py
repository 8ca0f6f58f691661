"""The defaults reach the published scores, over 100 evaluation episodes for each of three seeds."""

import pytest

from support.in_process import make_job, run_here

GOALS = {
    "ppo": ("CartPole-v1", 100_000, 475),
    "sac": ("Pendulum-v1", 20_000, -180),
    "td3": ("Pendulum-v1", 20_000, -180),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", GOALS)
def test_the_defaults_reach_the_score(name, seed):
    env, steps, goal = GOALS[name]
    run = run_here(make_job({"algorithm.name": name, "env.id": env, "run.seed": seed}))
    print(f"{name} on {env}, seed {seed}: {run.before.reward:.1f} -> {run.after.reward:.1f}")
    assert (run.metrics[-1]["env_steps"], len(run.after.attempts)) == (steps, 100)
    assert run.after.reward >= goal
