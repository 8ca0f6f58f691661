"""The job of a language model, around any kind of rollout worker."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rlfuse.config import LanguageConfig
from rlfuse.data import Task
from rlfuse.rollout import Group, Request, RolloutWorker, Sampler, Sampling
from rlfuse.train._language._plan import TaskPlan
from rlfuse.train._layout import Layout
from rlfuse.train._records import Job, Learner

ANSWER_TOKENS = 256  # the default length limit: a worked solution
_BATCH_RETRIES = 2

WorkerFactory = Callable[[Sampler], RolloutWorker[Request, Group]]


def language_job(
    config: LanguageConfig,
    train: Sequence[Task],
    val: Sequence[Task],
    worker: WorkerFactory,
    *,
    judge: str,
    notes: Sequence[str] = (),
    fallible: bool = False,
) -> Job[Request, Group]:
    """`worker` is called in each rollout actor. `judge` says where rewards come from.

    A `fallible` worker gets more tries, as one server's death can cost it a whole batch.
    """
    from rlfuse.rollout import check_engine, locate_model

    rollout = config.rollout
    rollout.max_new_tokens = rollout.max_new_tokens or ANSWER_TOKENS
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
        truncated=rollout.truncated,
        rounds=config.algorithm.max_sampling_rounds if config.algorithm.dynamic_sampling else 0,
        retries=_BATCH_RETRIES if fallible else 0,
        seed=config.run.seed,
    )
    headline = (
        f"{config.model.path} with {config.algorithm.name.upper()} on {len(train):,} tasks, "
        f"{judge}: {config.train.steps} steps of {plan.prompts_per_step} prompts x "
        f"{plan.group_size} answers of up to {rollout.max_new_tokens} tokens"
    )
    located = replace(config, model=replace(config.model, path=locate_model(config.model.path)))
    return Job(
        config=config,
        description="\n".join([headline, *notes]),
        plan=plan,
        make_worker=partial(_make_worker, located, worker),
        make_learner=partial(_make_learner, located),
        layout=Layout(
            workers=rollout.workers,
            learners=config.train.learners,
            max_staleness=config.train.max_staleness,
            worker_gpus=rollout.tensor_parallel_size,
            placement=rollout.placement,
            stack_workers=rollout.engine != "vllm",  # it sizes its cache by the GPU's free memory
        ),
        check=partial(check_engine, rollout),
    )


def _make_worker(
    config: LanguageConfig, worker: WorkerFactory, *, device: str
) -> RolloutWorker[Request, Group]:
    from rlfuse.rollout import make_sampler

    return worker(make_sampler(config.model, config.rollout, device=device))


def _make_learner(config: LanguageConfig, *, device: str) -> Learner[Group]:
    from rlfuse.train._learning._learner import PolicyLearner

    return PolicyLearner(config, device=device)
