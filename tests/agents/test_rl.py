"""The real loop, learner, proxy and agents around a tiny model, without Ray."""

import json
import math
import os
import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

from rlfuse.agents import LLM, RL, MessagesAdapter, Trainer, TrajectoryAdapter, algo
from rlfuse.agents._algorithms._base import block_on
from rlfuse.agents._algorithms._rl import PolicyWorker
from rlfuse.agents._proxy._engine import ChatEngine
from rlfuse.rollout import Request
from support.agents import ask, post, wait_until
from support.in_process import run_here

pytestmark = pytest.mark.usefixtures("local_workers")

TASKS = [{"text": f"task {number}"} for number in range(6)]


@pytest.fixture
def train(tiny_path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(agent, settings=(), run_job=run_here, val=TASKS[:1], **options):
        monkeypatch.setattr("rlfuse.train.run_job", run_job)
        config = {
            "model.path": tiny_path,
            "algorithm.num_generations": 4,
            "rollout.max_new_tokens": 5,
            "train.prompts_per_step": 2,
            "train.steps": 2,
            "train.lr": 1e-2,
            **dict(settings),
        }
        return Trainer(algorithm=RL(config), concurrency=4, **options).fit(agent, TASKS, val)

    return run


def letters(text):
    return sum(map(str.isalpha, text))


def team(task, resources):
    """A writer whose second call extends its first, and a critic with a call of its own."""
    greedy = {"temperature": 0, "max_tokens": 1}  # the run's settings win
    draft = ask(resources, task["text"], user="writer", **greedy)
    verdict = ask(resources, f"judge {draft}", user="critic", **greedy)
    said = [("user", task["text"]), ("assistant", draft), ("user", verdict)]
    # The tiny template writes no ">" before an earlier answer.
    messages = [{"role": role, "content": ">" * (role != "user") + text} for role, text in said]
    url = f"{resources['main_llm'].endpoint}/chat/completions"
    final = post(url, {"messages": messages, "user": "writer"}).json()["choices"][0]["message"]
    return letters(draft + final["content"])


@pytest.mark.parametrize("algorithm", ["grpo", "adpo"])
def test_the_learner_scores_the_tokens_that_the_agents_were_given(train, algorithm):
    run = train(team, {"algorithm.name": algorithm, "rollout.temperature": 0.8})
    for metrics in run.metrics:  # the second step shows that new weights reach the proxy
        assert metrics["logprob_gap"] < 1e-4
        assert metrics["grad_norm"] > 0
        assert (metrics["agent/calls"], metrics["answer/errors"]) == (3, 0)
        assert 2 <= metrics["agent/segments"] < 3
        assert 10 < metrics["answer/tokens"] <= 15
    attempts = run.steps[0].rollouts.attempts
    assert [one.group for one in attempts] == [0] * 4 + [1] * 4
    assert all(json.loads(one.prompt)["text"] == one.transcript[0]["content"] for one in attempts)


def test_the_kept_sets_reach_the_learner_and_not_the_agent(train):
    def agent(task, resources):
        url = f"{resources['main_llm'].endpoint}/chat/completions"
        asked = {"messages": [{"role": "user", "content": "hi"}], "n": 2, "return_token_ids": True}
        assert "support" not in post(url, asked).text
        return team(task, resources)

    keys = {"rollout.top_k": 3, "rollout.replay_support": True, "train.steps": 1}
    [metrics] = train(agent, keys).metrics
    assert metrics["logprob_gap"] < 1e-4
    assert 0 < metrics["entropy"] <= math.log(3)
    assert metrics["agent/segments"] < metrics["agent/calls"] == 5
    assert metrics["answer/errors"] == 0


def test_a_seed_repeats_a_run_and_only_chosen_sub_agents_train(train):
    options = {"adapter": TrajectoryAdapter(agents="critic"), "val": None}
    runs = [train(team, {"train.steps": 1, "run.seed": seed}, **options) for seed in (1, 1, 2)]
    first, again, other = ([one.answer for one in run.steps[0].rollouts.attempts] for run in runs)
    assert first == again != other
    assert len(set(first)) == 8
    assert runs[0].metrics[0]["agent/calls"] == 1


@pytest.mark.parametrize("on_failure", ["missing", "zero"])
def test_a_crash_scores_zero_or_is_missing(train, on_failure):
    def agent(task, resources, rollout):
        if letters(ask(resources, task["text"])) % 2 and rollout.mode == "train":
            os._exit(1)
        return 1

    adapter = TrajectoryAdapter(on_failure=on_failure)
    [metrics] = train(agent, {"train.steps": 1}, adapter=adapter).metrics
    crashes = metrics["answer/errors"]
    assert 0 < crashes < 8
    expected = (crashes, 1, False) if on_failure == "missing" else (0, 1 - crashes / 8, True)
    assert (metrics["reward/missing"], metrics["reward/mean"], metrics["grad_norm"] > 0) == expected


def test_an_agent_that_always_fails_stops_the_run_with_its_error(train):
    with pytest.raises(ValueError, match=r"val_dataset\[0\].*KeyError: 'question'"):
        train(lambda task, resources: task["question"])


def test_a_lost_rollout_worker_takes_its_rollouts_with_it(train, store, monkeypatch):
    def lose_it_once(job):
        worker, task = job.make_worker(device="cpu"), job.plan.train[0]
        requests = [Request(task=task, count=2, sampling=job.plan.sampling, seed=0)]
        connect = PolicyWorker._connect

        def die(*_):
            with socket.socket(fileno=os.dup(opened[0].fileno())) as line:
                line.shutdown(socket.SHUT_RDWR)  # the forked agents hold it open too
            raise MemoryError

        opened = []
        with monkeypatch.context() as patch:
            patch.setattr(
                PolicyWorker, "_connect", lambda w: opened.append(connect(w)) or opened[0]
            )
            patch.setattr(ChatEngine, "answer", die)
            with pytest.raises(MemoryError):
                worker.rollout(requests)
        wait_until(lambda: len(block_on(store.query_rollouts(status=["cancelled", "failed"]))) == 2)
        with pytest.raises(AuthenticationError):
            Client((worker._driver.host, worker._driver.port), authkey=b"wrong")
        return worker.rollout(requests)

    [group] = train(
        lambda task, r: letters(ask(r, task["text"])), run_job=lose_it_once, store=store
    )
    assert [(one.error, len(one.segments)) for one in group.trajectories] == [(None, 1)] * 2


def test_a_rollout_left_by_a_killed_run_loads_no_model(train, store):
    def leave_one(job):
        worker, task = job.make_worker(device="cpu"), job.plan.train[0]
        worker.rollout([Request(task=task, count=1, sampling=job.plan.sampling, seed=0)])

    @algo
    async def afterwards(*, store):
        [old] = await store.query_rollouts()
        left = await store.enqueue_rollout(old.input, metadata=old.metadata)
        return await store.wait_for_rollouts(rollout_ids=[left.rollout_id])

    train(team, run_job=leave_one, store=store)
    [done] = Trainer(algorithm=afterwards, store=store).fit(team)
    assert "the training run that queued this rollout has ended" in done.attempt.error


def test_a_temporary_store_keeps_nothing_that_has_been_learnt_from(tiny_path, monkeypatch):
    def one_step(job):
        worker = job.make_worker(device="cpu")
        _, summary = job.plan.collect(worker.rollout)
        return summary.reward, block_on(rl.store.query_rollouts())

    monkeypatch.setattr("rlfuse.train.run_job", one_step)
    rl = RL({"model.path": tiny_path, "rollout.max_new_tokens": 2, "train.prompts_per_step": 1})
    elsewhere = {"main_llm": LLM(model="./replaced-by-the-policy")}
    trainer = Trainer(algorithm=rl, concurrency=4, initial_resources=elsewhere)
    assert trainer.fit(lambda task, r: ask(r, "hi") is not None, TASKS) == (1, [])


def test_a_verl_style_dict_configures_the_run(tiny_path, monkeypatch):
    monkeypatch.setattr("rlfuse.train.run_job", run_here)
    config = {
        "algorithm": {"adv_estimator": "rloo", "use_kl_in_reward": False},
        "data": {"train_batch_size": 3, "max_prompt_length": 12, "max_response_length": 2},
        "actor_rollout_ref": {
            "model": {"path": tiny_path},
            "rollout": {"n": 2},
            "actor": {"optim": {"lr": 1e-3}},
        },
        "trainer": {"total_training_steps": 1},
    }
    trainer = Trainer(algorithm=RL(config), adapter=TrajectoryAdapter(on_failure="zero"))
    run = trainer.fit(lambda task, r: len(ask(r, task)), ["a", "b", "far too long"], ["c"])
    attempts = run.steps[0].rollouts.attempts
    assert len(attempts) == 6
    assert max(one.reward for one in attempts) == 2
    assert ["the limit is 12" in one.error for one in attempts if one.error] == [True] * 2


def test_what_does_not_apply_is_refused(tiny_path):
    for config, message in [
        ({"data.train": "tasks.jsonl"}, "data.train doesn't apply to RL"),
        ({"reward.name": "gsm8k"}, "reward.name doesn't apply to RL"),
        ({"tools.command": ["calculator"]}, "tools.command doesn't apply to RL"),
        ({"env.id": "CartPole-v1"}, "env.id"),
        ({"train.step": 1}, "did you mean train.steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            RL(config)
    rl = RL({"model.path": tiny_path})
    with pytest.raises(ValueError, match="RL needs a train_dataset"):
        Trainer(algorithm=rl).fit(team)
    robust = RL(
        {"model.path": tiny_path, "algorithm.name": "robust_grpo", "algorithm.group_key": "k"}
    )
    with pytest.raises(ValueError, match=r"train_dataset\[0\] has no 'k'"):
        Trainer(algorithm=robust).fit(team, TASKS)
    with pytest.raises(TypeError, match="RL needs a TrajectoryAdapter"):
        Trainer(algorithm=rl, adapter=MessagesAdapter()).fit(team, TASKS)
