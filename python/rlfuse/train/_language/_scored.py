"""The job of a config's own tasks and reward. The quickest checks come first."""

from functools import partial

from rlfuse.config import ARITHMETIC, DataSection, LanguageConfig
from rlfuse.data import Source, load_splits
from rlfuse.rewards import RewardFunction
from rlfuse.rollout import Group, Request, Reward, RolloutWorker, Sampler, make_reward
from rlfuse.train._language._episodic import episodic_job
from rlfuse.train._language._job import ANSWER_TOKENS, language_job
from rlfuse.train._records import Job

_ARITHMETIC_TOKENS = 12  # a sum's sentence


def scored_job(
    config: LanguageConfig,
    *,
    train_data: Source | None = None,
    val_data: Source | None = None,
    reward: RewardFunction | None = None,
) -> Job[Request, Group]:
    train, val = load_splits(config.data, train_data, val_data)
    if config.has_episodes:
        return episodic_job(config, train, val, reward)
    scorer = make_reward(config.reward, train, val, reward)
    if config.rollout.max_new_tokens is None:
        sums = train[0].source == val[0].source == ARITHMETIC
        config.rollout.max_new_tokens = _ARITHMETIC_TOKENS if sums else ANSWER_TOKENS

    # transformers takes seconds to import, which a mistyped key shouldn't wait for.
    from rlfuse.train._language._preflight import fitting_tasks

    train, val, notes = fitting_tasks(config, train, val)
    worker = partial(_single_turn, data=config.data, reward=scorer)
    return language_job(config, train, val, worker, judge=f"reward {scorer.name}", notes=notes)


def _single_turn(
    sampler: Sampler, *, data: DataSection, reward: Reward
) -> RolloutWorker[Request, Group]:
    from rlfuse.rollout import SingleTurnWorker

    return SingleTurnWorker(sampler, data, reward)
