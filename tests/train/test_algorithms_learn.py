"""Each algorithm's example config, through the real loop and sampler, on a tiny model."""

from pathlib import Path

import pytest

from rlfuse.config import ALGORITHMS, build_config, read_settings
from support.in_process import make_job, run_here
from support.tiny_models import save_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples" / "algorithms"
# No one answer suits both kinds, so a policy that ignores its prompt gets at most a half.
TASKS = [
    {"prompt": prompt * 6, "answer": wanted, "data_source": wanted}
    for prompt, wanted in (("#", "lower"), ("?", "upper"))
] * 4


def share_in_case(solution_str, ground_truth, **_):
    fits = str.islower if ground_truth == "lower" else str.isupper
    return sum(map(fits, solution_str[:2])) / 2


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_has_an_example(name):
    assert build_config(read_settings(EXAMPLES / f"{name}.yaml")).algorithm.name == name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in ALGORITHMS if name != "distill"),
        *(
            ("adpo", {"algorithm.anchor_update_mode": mode, "algorithm.ema_alpha": 0.99})
            for mode in ("on_policy", "fixed", "kl_triggered")
        ),
        ("grpo", {"model.lora_rank": 8, "model.dtype": "bfloat16", "train.lr": 1e-2}),
    ],
    ids=str,
)
def test_it_learns(tmp_path, name, keys):
    settings = read_settings(EXAMPLES / f"{name}.yaml") | {
        "model.path": save_checkpoint(tmp_path),
        "rollout.max_new_tokens": 2,
        "reward.workers": 0,
        "algorithm.num_generations": 16,
        "train.steps": 50,
        "train.lr": 3e-3,
        **keys,
    }
    run = run_here(make_job(settings, train_data=TASKS, val_data=TASKS[:2], reward=share_in_case))
    rewards = [step["reward/mean"] for step in run.metrics]
    print(name, keys, f"{sum(rewards[:3]) / 3:.2f} -> {sum(rewards[-5:]) / 5:.2f}")
    assert sum(rewards[:3]) / 3 < 0.33
    held_back = keys.get("algorithm.anchor_update_mode") == "fixed"
    assert sum(rewards[-5:]) / 5 > (0.4 if held_back else 0.6)
    assert all(step["entropy"] > 0 for step in run.metrics)
    assert run.metrics[0].get("adpo/anchor_kl", 0) == 0
