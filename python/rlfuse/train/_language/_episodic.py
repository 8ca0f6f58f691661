"""The job of episodes, in an environment or with tools. The quickest checks come first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from rlfuse.config import LanguageConfig, refuse
from rlfuse.data import Task
from rlfuse.rewards import RewardFunction
from rlfuse.rollout import (
    DIALECTS,
    Group,
    Request,
    Reward,
    RolloutWorker,
    Sampler,
    make_reward,
    task_number,
)
from rlfuse.train._language._episode_checks import located, token_limit
from rlfuse.train._language._job import ANSWER_TOKENS, language_job
from rlfuse.train._language._plan import Rollout
from rlfuse.train._records import Job, Plan, State, Summary


def episodic_job(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None,
) -> Job[Request, Group]:
    config.rollout.max_new_tokens = config.rollout.max_new_tokens or ANSWER_TOKENS
    reward = _final_reward(config, train, val, function)
    for_workers, server = located(config), None
    if config.env.name in DIALECTS:
        from rlfuse.rollout import AgentGymServer

        for task in chain(val, train):
            task_number(task, config.env.name)
        server = AgentGymServer(config.env, config.episode)
        for_workers.env.url = server.url

    from rlfuse.train._language._preflight import fitting_tasks

    train, val, notes = fitting_tasks(config, train, val)
    for_workers.episode.max_tokens = token_limit(config)
    worker = partial(_make_worker, config=for_workers, reward=reward)
    judges = [f"environment {config.env.name}" if config.env.name else "MCP tools"]
    judge = ", ".join(judges + ([f"reward {reward.name}"] if reward else []))
    turns = f"An answer is an episode of up to {config.episode.max_turns} turns of that length"
    job = language_job(
        config, train, val, worker, judge=judge, notes=[turns, *notes], fallible=True
    )
    if server is None:
        return job
    return replace(job, services=server.running, plan=_WatchfulPlan(job.plan, server.revive))


def _final_reward(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None,
) -> Reward | None:
    """An environment gives its own rewards, so there a final answer is scored only on request."""
    if config.tools.command or function or config.reward.name or config.reward.parts:
        return make_reward(config.reward, train, val, function)
    refuse(config.reward, None, "applies to an environment only with reward.name", prefix="reward.")
    return None


def _make_worker(
    sampler: Sampler, *, config: LanguageConfig, reward: Reward | None
) -> RolloutWorker[Request, Group]:
    from rlfuse.rollout import EpisodeWorker, make_interaction

    interaction = make_interaction(config.env, config.tools, config.episode)
    try:
        return EpisodeWorker(sampler, interaction, config.episode, config.data, reward)
    except BaseException:
        interaction.close()
        raise


class _WatchfulPlan:
    """A plan that has the server checked, and revived, before each rollout."""

    def __init__(self, plan: Plan[Request, Group], revive: Callable[[], str | None]) -> None:
        self._plan, self._revive = plan, revive

    def state_dict(self) -> State:
        return self._plan.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._plan.load_state_dict(state)

    def collect(self, rollout: Rollout) -> tuple[list[Group], Summary]:
        notes: list[str] = []
        groups, summary = self._plan.collect(partial(self._checked, rollout, notes))
        metrics = {**summary.metrics, "env/restarts": len(notes)}
        return groups, replace(summary, metrics=metrics, notes=(*summary.notes, *notes))

    def validate(self, rollout: Rollout, samples: int | None = None) -> Summary:
        notes: list[str] = []
        summary = self._plan.validate(partial(self._checked, rollout, notes), samples)
        return replace(summary, notes=(*summary.notes, *notes))

    def _checked(
        self, rollout: Rollout, notes: list[str], requests: Sequence[Request]
    ) -> list[Group]:
        if note := self._revive():
            notes.append(note)
        return rollout(requests)
