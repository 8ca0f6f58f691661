"""Put a run together. The quickest checks come first, and Ray and the model last."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from rlfuse.data import Task, read_tasks
from rlfuse.data._arithmetic import ARITHMETIC
from rlfuse.data._sources import Source
from rlfuse.rewards._lookup import RewardFunction
from rlfuse.rollout._records import Sampling
from rlfuse.rollout._reward import Reward, default_reward
from rlfuse.train._config import Config, DataConfig
from rlfuse.train._display import Display
from rlfuse.train._loop import run_loop
from rlfuse.train._metrics import mean_reward
from rlfuse.train._plan import Plan, hold_out
from rlfuse.train._run_folder import RunFolder, check_usable
from rlfuse.train._settings import ConfigSource, build_config, read_settings

# Default answer lengths: a sum's sentence, and a worked solution.
_ARITHMETIC_TOKENS = 12
_ANSWER_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Result:
    """Where a finished run is, and its mean validation reward before and after training."""

    run_dir: Path
    model_dir: Path
    val_reward_before: float
    val_reward_after: float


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
    settings = build_config(read_settings(config))
    check_usable(settings.run.dir)
    train, val = _read_data(settings.data, train_data, val_data)
    tasks = [*train, *val]
    if reward is None:
        settings.reward.name = settings.reward.name or default_reward(tasks)
    scorer = Reward(reward or settings.reward.name or "", settings.reward.kwargs)
    scorer.check(tasks)
    if settings.rollout.max_new_tokens is None:
        sums = all(task.source == ARITHMETIC for task in tasks)
        settings.rollout.max_new_tokens = _ARITHMETIC_TOKENS if sums else _ANSWER_TOKENS
    plan = Plan(
        train=train,
        val=val,
        steps=settings.train.steps,
        prompts_per_step=settings.train.prompts_per_step,
        group_size=settings.algorithm.num_generations,
        sampling=Sampling(
            max_new_tokens=settings.rollout.max_new_tokens,
            temperature=settings.rollout.temperature,
            top_p=settings.rollout.top_p,
            stop=tuple(settings.rollout.stop),
        ),
        seed=settings.run.seed,
    )
    with closing(Display(plan)) as display:
        display.say(
            f"Training {settings.model.path} with {settings.algorithm.name.upper()} on "
            f"{len(train):,} tasks, reward {scorer.name}: {plan.steps} steps of "
            f"{plan.prompts_per_step} prompts x {plan.group_size} answers of up to "
            f"{plan.sampling.max_new_tokens} tokens"
        )
        return _train(settings, plan, scorer, display)


def _read_data(
    config: DataConfig, train_data: Source | None, val_data: Source | None
) -> tuple[list[Task], list[Task]]:
    read = partial(read_tasks, prompt_key=config.prompt_key, answer_key=config.answer_key)
    train = list(read(config.train if train_data is None else train_data))
    val_source = config.val if val_data is None else val_data
    if val_source is None:
        return hold_out(train, config.val_size)
    return train, list(islice(read(val_source), config.val_size))


def _train(config: Config, plan: Plan, reward: Reward, display: Display) -> Result:
    # Ray and transformers take seconds to import, which a mistyped key shouldn't wait for.
    from rlfuse.rollout._single_turn import SingleTurnWorker
    from rlfuse.train._actors import start_actors
    from rlfuse.train._cluster import ray_cluster
    from rlfuse.train._learner import PolicyLearner
    from rlfuse.train._preflight import check_prompts, locate_model

    path = locate_model(config.model.path)
    check_prompts(path, plan)
    make_worker = partial(SingleTurnWorker, path, reward, batch_size=config.rollout.batch_size)
    make_learner = partial(
        PolicyLearner, path, config.train, config.algorithm, temperature=plan.sampling.temperature
    )
    with (
        ray_cluster(),
        start_actors(make_worker, make_learner, config.rollout.workers) as (workers, learner),
    ):
        folder = RunFolder(config)
        display.say(f"Writing to {folder.path}")
        before, after = run_loop(plan, workers, learner, [folder, display])
        display.close()
        model_dir = folder.save_model(learner)
    display.compare(after)
    display.say(f"Saved the model in {model_dir}")
    return Result(
        run_dir=folder.path,
        model_dir=model_dir,
        val_reward_before=mean_reward(before),
        val_reward_after=mean_reward(after),
    )
