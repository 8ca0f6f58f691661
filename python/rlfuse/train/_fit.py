"""`rlfuse train`, from Python."""

from dataclasses import replace

from rlfuse.config import ConfigSource
from rlfuse.data import Source
from rlfuse.rewards import RewardFunction
from rlfuse.train._kinds import build_job
from rlfuse.train._run import Result, run_job
from rlfuse.train._run_folder import check_usable, run_config


def fit(
    config: ConfigSource = None,
    *,
    train_data: Source | None = None,
    val_data: Source | None = None,
    reward: RewardFunction | None = None,
) -> Result:
    """Train as `rlfuse train` does.

    `config` is a YAML file's path, or a dict with nested or dotted keys. `train_data` and
    `val_data` (rows as dicts, or `Task`s) replace `data.train` and `data.val`, and `reward`, a
    function with verl's `compute_score` signature, replaces `reward.name`.
    """
    settings = run_config(config)
    check_usable(settings)
    objects = {"train_data": train_data, "val_data": val_data, "reward": reward}
    given = tuple(name for name, value in objects.items() if value is not None)
    return run_job(replace(build_job(settings, **objects), objects=given))
