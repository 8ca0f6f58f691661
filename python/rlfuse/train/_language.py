"""Make the job of a language model. The quickest checks come first, and all before any process."""

import copy
import importlib.util
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from rlfuse import _user_code
from rlfuse._subprocess import locate_command
from rlfuse.config import (
    ANSWER_TOKENS,
    ARITHMETIC,
    OPENENV,
    DataSection,
    LanguageConfig,
    RewardSection,
    read_servers,
    refuse,
)
from rlfuse.data import Source, Task, column_notes, load_splits
from rlfuse.rewards import RewardFunction
from rlfuse.rollout import (
    DIALECTS,
    EnvironmentServers,
    EpisodeWorker,
    Group,
    Request,
    Reward,
    RolloutWorker,
    Sampler,
    Sampling,
    SingleTurnWorker,
    check_engine,
    locate_model,
    make_interaction,
    make_reward,
    make_sampler,
    task_number,
)
from rlfuse.train._job import ActorLayout, Job, Plan, State, Summary
from rlfuse.train._learner import PolicyLearner
from rlfuse.train._plan import Rollout, TaskPlan
from rlfuse.train._preflight import (
    checked_teacher,
    fitting_tasks,
    locate_critic,
    needs_long_rope,
    positions_of,
    tool_format_notes,
)
from rlfuse.train._teacher import DIVERGENCE

_ARITHMETIC_TOKENS = 12  # a sum's sentence
_BATCH_RETRIES = 2
_LONG_ROPE = (
    "Sequences may pass the model's original_max_position_embeddings, so all of them get "
    "LongRoPE's long factors (model.long_rope)"
)
_WORKER_MEMORY = {
    "transformers": "Lower rollout.batch_size",
    "vllm": "Lower rollout.gpu_memory_utilization or rollout.batch_size, or raise "
    "rollout.tensor_parallel_size",
}
_LEARNER_MEMORY = (
    "Lower train.micro_batch_tokens, set model.gradient_checkpointing or model.offload, or raise "
    "train.learners"
)
WorkerFactory = Callable[[Sampler], RolloutWorker[Request, Group]]


def task_job(
    config: LanguageConfig,
    *,
    train_data: Source | None = None,
    val_data: Source | None = None,
    reward: RewardFunction | None = None,
) -> Job[Request, Group]:
    """The job of a config's own tasks and reward, or of those given in their place."""
    train, val = load_splits(config.data, train_data, val_data)
    if config.has_episodes:
        return _episode_job(config, train, val, reward)
    scorer = _reward(config, train, val, reward)
    if config.rollout.max_new_tokens is None:
        sums = train[0].source == val[0].source == ARITHMETIC
        config.rollout.max_new_tokens = _ARITHMETIC_TOKENS if sums else ANSWER_TOKENS

    train, val, notes = fitting_tasks(config, train, val)
    notes += [*column_notes(train[0], config.data.prompt_template), *scorer.notes]
    worker = partial(_single_turn_worker, data=config.data, reward=scorer)
    return language_job(
        config,
        train,
        val,
        worker,
        reward_source=f"reward {scorer.name}",
        notes=notes,
        single_turn=True,
    )


def _reward(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None,
) -> Reward:
    """Distillation alone also takes tasks that no built-in reward suits, such as bare prompts."""
    unasked = function is None and config.reward == RewardSection()
    try:
        return make_reward(config.reward, train, val, function)
    except ValueError:
        if not (unasked and config.algorithm.ignores_rewards):
            raise
    config.reward.name = None
    reward = Reward(zero, config=RewardSection(workers=0))
    reward.notes.append(f"No built-in reward suits the tasks, so all get 0: watch {DIVERGENCE}")
    return reward


def zero(**_: Any) -> float:
    return 0.0


def _single_turn_worker(
    sampler: Sampler, *, data: DataSection, reward: Reward
) -> RolloutWorker[Request, Group]:
    return SingleTurnWorker(sampler, data, reward)


def _episode_job(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None,
) -> Job[Request, Group]:
    config.rollout.max_new_tokens = config.rollout.max_new_tokens or ANSWER_TOKENS
    reward = _final_reward(config, train, val, function)
    for_workers, servers = _located(config), None
    if config.env.name in DIALECTS:
        for task in chain(val, train):
            task_number(task, config.env.name)
    if config.env.has_servers:
        servers = EnvironmentServers(config.env, config.episode, config.rollout.workers)
        for_workers.env.url = servers.urls

    train, val, notes = fitting_tasks(config, train, val)
    if not config.env.name:
        notes += tool_format_notes(config)
    for_workers.episode.max_tokens = _token_limit(config)
    worker = partial(_episode_worker, config=for_workers, reward=reward)
    sources = [f"environment {config.env.name}" if config.env.name else "MCP tools"]
    reward_source = ", ".join(sources + ([f"reward {reward.name}"] if reward else []))
    turns = f"An answer is an episode of up to {config.episode.max_turns} turns of that length"
    job = language_job(
        config,
        train,
        val,
        worker,
        reward_source=reward_source,
        notes=[turns, *notes, *(reward.notes if reward else ())],
        fallible=True,
    )
    if servers is None:
        return job
    return replace(job, services=servers.running, plan=_ServerPlan(job.plan, servers))


def _final_reward(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    function: RewardFunction | None,
) -> Reward | None:
    """An environment gives its own rewards, so there a final answer is scored only on request."""
    if not config.env.name or function or config.reward.name or config.reward.parts:
        return _reward(config, train, val, function)
    refuse(config.reward, None, "applies to an environment only with reward.name", prefix="reward.")
    return None


def _episode_worker(
    sampler: Sampler, *, config: LanguageConfig, reward: Reward | None
) -> RolloutWorker[Request, Group]:
    interaction = make_interaction(config.env, config.tools, config.episode)
    try:
        return EpisodeWorker(sampler, interaction, config.episode, config.data, reward)
    except BaseException:
        interaction.close()
        raise


class _ServerPlan:
    """A plan whose rollouts get environments on servers that have been checked, and revived."""

    def __init__(self, plan: Plan[Request, Group], servers: EnvironmentServers) -> None:
        self._plan, self._servers = plan, servers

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
        notes += self._servers.revive()
        return self._servers.rollout(rollout, requests)


def _located(config: LanguageConfig) -> LanguageConfig:
    """Return a copy whose files and programs exist, and are named for any working directory."""
    config = copy.deepcopy(config)
    env, tools, episode = config.env, config.tools, config.episode
    if env.name and _user_code.is_spec(env.name):
        env.name = _checked_spec("env.name", env.name, **env.kwargs)
        _check_methods(env.name)
    env.action_parser = _checked_spec("env.action_parser", env.action_parser, "text")
    tools.format = _checked_spec("tools.format", tools.format, "text")
    if env.prompt:
        env.prompt = _checked_spec("env.prompt", env.prompt, messages=None, observation=None)
    if episode.turn_reward:
        keywords = dict.fromkeys(["task", "messages", "reward", "done"])
        episode.turn_reward = _checked_spec("episode.turn_reward", episode.turn_reward, **keywords)
    if env.name == OPENENV and importlib.util.find_spec("openenv") is None:
        raise ValueError("env.name=openenv needs its client: pip install 'rlfuse[openenv]'")
    for label, server in read_servers(tools).items():
        if importlib.util.find_spec("mcp") is None:
            raise ValueError(f"{server.key} needs the MCP SDK: pip install 'rlfuse[agents]'")
        if not label:
            tools.command = locate_command(server.command, server.key)
        elif server.command:
            tools.servers[label] = {"command": locate_command(server.command, server.key)}
        if server.token_env and server.token_env not in os.environ:
            raise ValueError(f"{server.key}.token_env: {server.token_env} isn't set")
    if missing := [name for name in tools.pass_env if name not in os.environ]:
        raise ValueError(f"tools.pass_env: {missing[0]} isn't set")
    return config


def _token_limit(config: LanguageConfig) -> int | None:
    chosen, positions = config.episode.max_tokens, positions_of(config)
    if chosen and positions and chosen > positions:
        raise ValueError(f"episode.max_tokens={chosen} exceeds the model's {positions} positions")
    return chosen or positions


def _checked_spec(key: str, spec: str, /, *arguments: str, **keywords: Any) -> str:
    """Check that a user's object can be called like this. A built-in's name passes as it is."""
    if not _user_code.is_spec(spec):
        return spec
    own = _user_code.load(spec, key)
    if not (key == "env.prompt" and isinstance(own, str)):
        try:
            inspect.signature(own).bind(*arguments, **keywords)
        except TypeError as error:
            names = ", ".join([*arguments, *(f"{name}=" for name in keywords)])
            raise ValueError(f"{key}: {spec} must be callable with ({names}): {error}") from None
    return _user_code.absolute_spec(spec)


def _check_methods(spec: str) -> None:
    own = _user_code.load(spec, "env.name")
    if inspect.isclass(own) and not (hasattr(own, "reset") and hasattr(own, "step")):
        raise ValueError(f"env.name: {spec} needs the methods reset(task, seed) and step(action)")


def language_job(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    worker: WorkerFactory,
    *,
    reward_source: str,
    notes: Sequence[str] = (),
    fallible: bool = False,
    single_turn: bool = False,
) -> Job[Request, Group]:
    """`worker` is called in each rollout actor. `reward_source` says where rewards come from.

    A `fallible` worker gets more tries, as one server's death can cost it a whole batch. With
    `single_turn`, the tasks' own prompts are the only ones.
    """
    rollout = config.rollout
    rollout.max_new_tokens = rollout.max_new_tokens or ANSWER_TOKENS
    config.train.count_steps(len(train))
    plan = TaskPlan(
        train=train,
        val=val,
        prompts_per_step=config.train.prompts_per_step,
        group_size=config.algorithm.num_generations,
        sampling=Sampling(
            max_new_tokens=rollout.max_new_tokens,
            temperature=rollout.temperature,
            top_k=rollout.top_k,
            top_p=rollout.top_p,
            stop=tuple(rollout.stop),
            with_support=rollout.replay_support,
        ),
        shuffle=config.data.shuffle,
        truncated=rollout.truncated,
        rounds=config.algorithm.max_sampling_rounds if config.algorithm.dynamic_sampling else 0,
        retries=_BATCH_RETRIES if fallible else 0,
        seed=config.run.seed,
    )
    headline = (
        f"{config.model.path} with {config.algorithm.name.upper()} on {len(train):,} tasks, "
        f"{reward_source}: {config.train.steps} steps of {plan.prompts_per_step} prompts x "
        f"{plan.group_size} answers of up to {rollout.max_new_tokens} tokens"
    )
    long_rope = needs_long_rope(config, (val, train) if single_turn else None)
    if long_rope and config.model.long_rope is None:
        notes = [*notes, _LONG_ROPE]
    model = replace(config.model, path=locate_model(config.model.path), long_rope=long_rope)
    algorithm = replace(config.algorithm, teacher=checked_teacher(config))
    if algorithm.teacher:
        use = "are only reported" if algorithm.ignores_rewards else "are in the loss too"
        notes = [f"The teacher is {config.algorithm.teacher}. Rewards {use}", *notes]
    if algorithm.critic_path:
        algorithm.critic_path = locate_critic(config)
    located = replace(config, model=model, algorithm=algorithm)
    return Job(
        config=config,
        description="\n".join([headline, *notes]),
        plan=plan,
        make_worker=partial(_make_worker, located, worker),
        make_learner=partial(PolicyLearner, located),
        layout=ActorLayout(
            workers=rollout.workers,
            learners=config.train.learners,
            max_staleness=config.train.max_staleness,
            worker_gpus=rollout.tensor_parallel_size,
            placement=rollout.placement,
            stack_workers=rollout.engine != "vllm",  # it sizes its cache by the GPU's free memory
        ),
        worker_memory_advice=_WORKER_MEMORY[rollout.engine],
        learner_memory_advice=_LEARNER_MEMORY,
        sharded_weights=True,
        check=partial(check_engine, rollout),
    )


def _make_worker(
    config: LanguageConfig, worker: WorkerFactory, *, device: str
) -> RolloutWorker[Request, Group]:
    return worker(make_sampler(config.model, config.rollout, device=device))
