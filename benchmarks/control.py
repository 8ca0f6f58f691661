"""Environment steps per second of PPO, SAC and TD3, against Stable-Baselines3.

Run `python benchmarks/control.py` on a quiet machine. Both sides get rlfuse's default networks,
batch size and schedule of updates. Ours goes through the Ray loop, metrics and display included.
The clock starts after a warm-up on both sides, and our start-up is reported beside the rates.
"""

import argparse
import contextlib
import importlib.metadata
import io
import json
import os
import platform
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.noise import NormalActionNoise

from rlfuse.config import build_config
from rlfuse.train import build_job, run_job

PACKAGES = ["rlfuse", "torch", "numpy", "ray", "gymnasium", "stable_baselines3"]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Case:
    name: str
    env: str
    warm_up: int  # steps of the loop; for SAC and TD3, the first is the random one
    timed: int


CASES = [
    Case("ppo", "CartPole-v1", 1, 4),
    Case("sac", "Pendulum-v1", 2, 4),
    Case("td3", "Pendulum-v1", 2, 5),
]


def config_of(case: Case, hidden: list[int] | None, folder: str | None = None) -> Any:
    settings = {
        "algorithm.name": case.name,
        "env.id": case.env,
        "train.steps": case.warm_up + case.timed + 1,  # the clock stops as the last one begins
        "train.val_episodes": 1,
        "run.dir": folder,
        **({"model.hidden": hidden} if hidden else {}),
    }
    config = build_config(settings)
    if case.name != "ppo":
        config.algorithm.random_steps = config.rollout.steps
    return config


def time_rlfuse(case: Case, hidden: list[int] | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        begun, starts = time.perf_counter(), []
        job = build_job(config_of(case, hidden, f"{folder}/run"))
        collect = job.plan.collect

        def clocked(rollout: Any) -> Any:
            starts.append(time.perf_counter())
            return collect(rollout)

        job.plan.collect = clocked
        lines = (run_job(job).run_dir / "metrics.jsonl").read_text().splitlines()
    return {
        "steps": case.timed * job.config.rollout.steps,
        "updates": sum(json.loads(line)["updates"] for line in lines[case.warm_up : -1]),
        "seconds": starts[-1] - starts[case.warm_up],
        "start_up": starts[0] - begun,
    }


def baseline(case: Case, config: Any) -> Any:
    algorithm, chunk = config.algorithm, config.rollout.steps
    options = {
        "policy_kwargs": {"net_arch": config.model.hidden},
        "learning_rate": config.train.lr,
        "batch_size": config.train.batch_size,
        "device": "cpu",
        "seed": 0,
    }
    if case.name == "ppo":
        options |= {"n_steps": chunk, "n_epochs": algorithm.epochs}
    else:
        options |= {"learning_starts": chunk, "train_freq": chunk, "gradient_steps": chunk}
    if case.name == "td3":
        options["action_noise"] = NormalActionNoise([0.0], [algorithm.exploration_noise])
    with warnings.catch_warnings(action="ignore"):  # of a last minibatch that is smaller
        return getattr(stable_baselines3, case.name.upper())("MlpPolicy", case.env, **options)


def time_baseline(case: Case, hidden: list[int] | None, threads: int) -> dict[str, float]:
    config = config_of(case, hidden)
    torch.set_num_threads(threads)
    model, chunk, updates = baseline(case, config), config.rollout.steps, []
    model.learn(case.warm_up * chunk)
    optimizer = (model.policy if case.name == "ppo" else model.critic).optimizer
    optimizer.register_step_post_hook(lambda *_: updates.append(None))
    start = time.perf_counter()
    model.learn(case.timed * chunk, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    steps = model.num_timesteps - case.warm_up * chunk
    return {"steps": steps, "updates": len(updates), "seconds": seconds, "threads": threads}


def rate(run: dict[str, float]) -> float:
    return run["steps"] / run["seconds"]


def race(case: Case, hidden: list[int] | None, rounds: int) -> dict[str, Any]:
    """The first round tries each thread count for the baseline, and later ones keep the best."""
    counts = sorted({1, min(2, CORES), min(4, CORES), min(8, CORES)})
    tried = [time_baseline(case, hidden, threads) for threads in counts]
    theirs, ours = [max(tried, key=rate)], [time_rlfuse(case, hidden)]
    for _ in range(rounds - 1):
        theirs.append(time_baseline(case, hidden, int(theirs[0]["threads"])))
        ours.append(time_rlfuse(case, hidden))
    if len({(run["steps"], run["updates"]) for run in ours + theirs}) > 1:
        raise RuntimeError(f"the two sides did different work: {ours} and {theirs}")
    config = config_of(case, hidden)
    return {
        "algorithm": case.name,
        "env": case.env,
        "hidden": config.model.hidden,
        "batch_size": config.train.batch_size,
        "rlfuse": ours,
        "stable_baselines3": theirs,
        "thread_trials": tried,
    }


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor()),
        "cores": CORES,
        "python": platform.python_version(),
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def table(races: list[dict[str, Any]]) -> str:
    rows = [
        "| | Layers, batch | rlfuse, steps/s | Stable-Baselines3, steps/s | Ratio | Our start-up |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for one in races:
        sides = one["rlfuse"], one["stable_baselines3"]
        ours, theirs = (statistics.median(map(rate, runs)) for runs in sides)
        start_up, threads = (
            statistics.median(r["start_up"] for r in sides[0]),
            sides[1][0]["threads"],
        )
        rows.append(
            f"| {one['algorithm'].upper()} on {one['env']} | {one['hidden']}, {one['batch_size']} "
            f"| {ours:,.0f} | {theirs:,.0f} (threads: {threads}) | {ours / theirs:.2f}x "
            f"| {start_up:.0f} s |"
        )
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/control.json")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--hidden", type=int, nargs="+", help="other layer widths, for both sides")
    parser.add_argument("--only", choices=[case.name for case in CASES])
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in (None, case.name)]
    report = {
        "machine": machine(),
        "races": [race(c, options.hidden, options.rounds) for c in cases],
    }
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(table(report["races"]), f"\n\n{report['machine']['cpu']}, {CORES} cores", sep="")


if __name__ == "__main__":
    main()
