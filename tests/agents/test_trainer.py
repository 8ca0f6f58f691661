"""Agents of every shape, and their faults, on the real workers without Ray."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from rlfuse.agents import (
    LLM,
    Algorithm,
    Baseline,
    Command,
    MessagesAdapter,
    PromptTemplate,
    Proxy,
    RolloutConfig,
    Store,
    Trainer,
    algo,
    emit_reward,
    reward,
)
from rlfuse.agents._algorithms._base import block_on
from support.agents import (
    ask,
    is_gone,
    rewards_of,
    run_tasks,
    scripted_endpoint,
    wait_until,
    written,
)

pytestmark = pytest.mark.usefixtures("local_workers")


def plain(task, resources):
    return np.float32(task * resources["factor"])


async def awaiting(task, resources):
    await asyncio.sleep(0)
    return plain(task, resources)


def emitting(task, resources):
    emit_reward(-1)
    thread = threading.Thread(target=emit_reward, args=(plain(task, resources),))
    thread.start()
    thread.join()


def decorated(task, resources):
    reward(plain)(task, resources)


async def decorated_awaiting(task, resources):
    await reward(awaiting)(task, resources)


class WithMethod:
    def __init__(self):
        self.lock = threading.Lock()  # made in the worker: it can't be pickled

    async def rollout(self, task, resources, rollout):
        return plain(rollout.input, resources)


class Callable:
    def __call__(self, task, resources):
        return plain(task, resources)


@pytest.mark.parametrize(
    "agent", [plain, awaiting, emitting, decorated, decorated_awaiting, WithMethod, Callable()]
)
def test_every_shape_of_agent_gives_its_reward(agent):
    done = run_tasks(agent, [1, 2], initial_resources={"factor": 3}, proxy=Proxy(api_key="k"))
    assert [(one.attempt.error, rewards_of(spans)[-1]) for one, spans in done] == [
        (None, 3),
        (None, 6),
    ]


def test_emitting_outside_a_rollout_only_checks_the_value():
    assert reward(lambda: 2)() == 2
    with pytest.raises(TypeError, match="a reward must be a number, got str"):
        emit_reward("1")


def test_each_fault_costs_only_its_own_rollout(tmp_path, skip_ahead):
    def agent(task, resources):
        if task == "bystander":  # it runs beside all the others
            wait_until((tmp_path / "go").exists)
        elif task == "last":
            (tmp_path / "go").touch()
        elif task == "raise":
            raise KeyError("no such tool")
        elif task == "exit":
            sys.exit(3)
        elif task == "die":
            os._exit(4)
        elif task == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif task == "hang":
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}")
            time.sleep(600)
        elif task in ("text", "nan"):
            return "1" if task == "text" else float("nan")
        else:
            return len(ask(resources, task))
        return 1

    errors = {
        "bystander": None,
        "raise": "KeyError: 'no such tool'",
        "exit": "SystemExit: 3",
        "die": "exited with status 4",
        "kill": "was ended by signal 9",
        "hang": "timeout_seconds=100",
        "text": "a reward must be a number",
        "nan": "a reward must be finite",
        "drop": "didn't answer",
        "fine": None,
        "last": None,
    }
    skip_ahead(100, lambda: written(tmp_path / "pids"))
    with scripted_endpoint(lambda body: None if "drop" in str(body) else "ok") as upstream:
        done = run_tasks(
            agent,
            list(errors),
            {"hang": RolloutConfig(timeout_seconds=100)},
            concurrency=2,
            initial_resources={"main_llm": LLM(model="m", endpoint=upstream.url)},
        )
    for rollout, _ in done:
        expected = errors[rollout.input]
        assert rollout.status == ("failed" if expected else "succeeded")
        assert not expected or expected in rollout.attempt.error
    for pid in (tmp_path / "pids").read_text().split():
        wait_until(lambda pid=pid: is_gone(int(pid)))


def test_an_agent_that_holds_the_interpreter_is_stopped_and_retried(tmp_path, skip_ahead):
    def agent(task, resources, rollout):
        (tmp_path / "begun").touch()
        return 9**9**9**task if rollout.attempt.sequence_id == 1 else 1

    skip_ahead(100, (tmp_path / "begun").exists)
    config = RolloutConfig(unresponsive_seconds=100, max_attempts=2)
    [(rollout, spans)] = run_tasks(agent, [1], rollout_config=config)
    assert (rollout.status, rewards_of(spans)) == ("succeeded", [1])
    assert rollout.attempt.sequence_id == 2


def test_processes_draw_their_own_random_numbers_and_keep_their_tasks_apart(tmp_path):
    async def agent(task, resources):
        async def straggle():
            while task == 0:
                await asyncio.sleep(0.01)
                emit_reward(-1)

        (tmp_path / str(task)).touch()
        wait_until((tmp_path / "1").exists)
        agent.left = asyncio.create_task(straggle())
        await asyncio.sleep(0.05 * (task > 1))
        return np.random.random()

    done = run_tasks(agent, range(4), concurrency=2)
    assert [len(spans) for _, spans in done] == [1] * 4
    assert len({rewards_of(spans)[0] for _, spans in done}) == 4


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
given = json.load(sys.stdin)
def post(route, body):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + route
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))
task = given["task"]
with open(task, "w") as file:
    file.write(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
if task == "crash":
    sys.exit("out of cheese")
if task == "hang":
    time.sleep(600)
text = given["resources"]["prompt"]["template"] + sys.argv[1] + os.environ["MARK"]
answer = post("/chat/completions", {"messages": [{"role": "user", "content": text}]})
post("/reward", {"reward": answer["choices"][0]["message"]["content"] == "Say $HOME; true!"})
"""  # noqa: E501


def test_a_command_reports_over_http_and_leaves_no_process(tmp_path):
    args = [sys.executable, "-S", "-c", PROGRAM, "$HOME; true"]

    @algo
    async def run(*, store):
        ids = [(await store.enqueue_rollout(one)).rollout_id for one in ("hang", "crash", "fine")]
        wait_until(lambda: written(tmp_path / "hang"))
        await store.cancel_rollout(ids[0])
        done = await store.wait_for_rollouts(rollout_ids=ids, timeout=300)
        for pid in " ".join(path.read_text() for path in tmp_path.iterdir()).split():
            wait_until(lambda pid=pid: is_gone(int(pid)))
        return done, await store.query_spans(ids[2])

    with scripted_endpoint(lambda body: body["messages"][0]["content"]) as upstream:
        llm = LLM(model="m", endpoint=upstream.url)
        resources = {"main_llm": llm, "prompt": PromptTemplate(template="Say ")}
        trainer = Trainer(algorithm=run, initial_resources=resources, proxy=Proxy(api_key="k"))
        done, spans = trainer.fit(Command(args, env={"MARK": "!"}, cwd=tmp_path))
    assert [one.status for one in done] == ["cancelled", "failed", "succeeded"]
    assert done[1].attempt.error == "the command exited with status 1: out of cheese"
    assert rewards_of(spans) == [1.0]


def test_an_exporter_made_in_a_rollout_finds_the_store():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    def agent(task, resources):
        assert "/attempt/" in os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
        provider.get_tracer("test").start_span(task).end()

    done = run_tasks(agent, ["one", "two"], proxy=Proxy(api_key="a+b=="))
    assert [[span.name for span in spans] for _, spans in done] == [["one"], ["two"]]


@pytest.mark.parametrize("is_global", [True, False])
def test_an_exporter_that_a_process_keeps_reports_to_each_rollout(is_global):
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    class Agent:
        def __init__(self):
            self.provider = TracerProvider()
            self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            if is_global:
                trace.set_tracer_provider(self.provider)

        def rollout(self, task, resources):
            self.provider.get_tracer("test").start_span(task).end()
            if not is_global:  # the global one is flushed for the agent
                self.provider.force_flush()
                self.provider.get_tracer("test").start_span("too late").end()

    done = run_tasks(Agent, list("abcde"), concurrency=2, proxy=Proxy(api_key="k"))
    assert [[span.name for span in spans] for _, spans in done] == [[one] for one in "abcde"]


def test_the_users_own_openai_variables_stay_where_the_proxy_has_no_model(monkeypatch):
    def agent(task, resources):
        url = resources["m"].endpoint if resources else None
        return (os.environ.get("OPENAI_BASE_URL"), os.environ["OPENAI_API_KEY"]) == (url, "own")

    @algo
    async def run(*, store):
        for resources in ({"m": LLM(model="m")}, {}):
            await store.add_resources(resources)
            rollout_id = (await store.enqueue_rollout(0)).rollout_id
            await store.wait_for_rollouts(rollout_ids=[rollout_id], timeout=300)
            assert rewards_of(await store.query_spans(rollout_id)) == [1]

    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "own")
    Trainer(algorithm=run).fit(agent)


def test_an_algorithm_gets_what_it_names_and_may_be_a_class():
    adapter, proxy = MessagesAdapter(), Proxy()

    @algo
    def named(val_dataset, *, adapter, proxy, initial_resources, rounds=7):
        return val_dataset, adapter, proxy, initial_resources, rounds

    class Own(Algorithm):
        async def run(self, train_dataset, val_dataset):
            return train_dataset, (await self.store.get_latest_resources()).resources

    async def in_a_notebook():
        return Trainer(algorithm=Own(), initial_resources={"k": 1}).fit(plain, iter([5]))

    trainer = Trainer(algorithm=named, adapter=adapter, proxy=proxy, initial_resources={"k": 1})
    assert trainer.fit(plain, [1], [2]) == ([2], adapter, proxy, {"k": 1}, 7)
    assert asyncio.run(in_a_notebook()) == ([5], {"k": 1})


def test_agent_lightnings_spellings_work(store):
    @algo
    async def function(*, store, llm_proxy, initial_resources):
        return store, llm_proxy, initial_resources

    class Own(Algorithm):
        def run(self, train_dataset=None, val_dataset=None):
            found = self.get_trainer(), self.get_store(), self.get_adapter(), self.get_llm_proxy()
            return *found, self.get_initial_resources()

    assert (function.is_async(), Own().is_async(), Baseline().is_async()) == (True, False, True)
    assert asyncio.run(function(store=1, llm_proxy=2, initial_resources=3)) == (1, 2, 3)
    with pytest.raises(ValueError, match="the store has not been set"):
        function.run()
    function.set_store(store)
    assert asyncio.run(function.run()) == (store, None, None)

    own, adapter, proxy = Own(), MessagesAdapter(), Proxy()
    trainer = Trainer(algorithm=own, store=store, adapter=adapter, proxy=proxy)
    own.set_initial_resources({"k": 1})
    assert trainer.fit(plain) == own() == (trainer, store, adapter, proxy, {"k": 1})
    function.set_llm_proxy(proxy)
    assert asyncio.run(function.run())[1] is proxy


def test_an_algorithms_error_stops_the_agents_and_their_rollouts_wait_in_the_store(tmp_path):
    def agent(task, resources):
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(600)

    @algo
    async def failing(*, store):
        await store.enqueue_rollout(4)
        wait_until(lambda: written(tmp_path / "pid"))
        raise KeyboardInterrupt

    @algo
    async def finishing(*, store):
        [left] = await store.query_rollouts()
        return await store.wait_for_rollouts(rollout_ids=[left.rollout_id], timeout=300)

    with pytest.raises(KeyboardInterrupt):
        Trainer(algorithm=failing, store=tmp_path / "kept.db").fit(agent)
    assert is_gone(int((tmp_path / "pid").read_text()))
    [done] = Trainer(algorithm=finishing, store=tmp_path / "kept.db").fit(lambda task, _: task)
    assert (done.status, done.attempt.sequence_id) == ("succeeded", 2)


def test_what_a_killed_trainer_was_running_is_queued_again(tmp_path, monkeypatch):
    path = tmp_path / "kept.db"

    def agent(task, resources):
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(600)

    def statuses():
        with Store(path) as store:
            return [one.status for one in block_on(store.query_rollouts())]

    @algo
    async def finishing(*, store):
        ids = [one.rollout_id for one in await store.query_rollouts()]
        return await store.wait_for_rollouts(rollout_ids=ids[1:], timeout=300)

    with Store(path) as store:  # the first is a runner's of the user's own
        block_on(store.enqueue_rollout(0, config=RolloutConfig(timeout_seconds=1e6)))
        block_on(store.dequeue_rollout())
    killed = multiprocessing.get_context("fork").Process(
        target=Trainer(store=path).fit, args=(agent, [1, 2])
    )
    killed.start()
    try:
        pid = wait_until(lambda: written(tmp_path / "pid"))
        wait_until(lambda: len(statuses()) == 3)
        assert statuses() == ["preparing", "running", "queuing"]
    finally:
        killed.kill()
    wait_until(lambda: is_gone(int(pid)))
    killed.join()

    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)  # past its time limit
    assert statuses() == ["preparing", "requeuing", "queuing"]
    done = Trainer(algorithm=finishing, store=path).fit(lambda task, _: task)
    assert [one.status for one in done] == ["succeeded"] * 2
    assert [one.attempt.sequence_id for one in done] == [2, 1]


def test_the_algorithm_hears_when_results_cannot_be_stored(monkeypatch):
    def full(*_, **__):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(Store, "_conclude", full)
    with pytest.raises(RuntimeError, match="disk is full"):
        run_tasks(lambda task, resources: 1, [1])


def test_mistakes_are_named_before_anything_starts():
    lock = threading.Lock()
    for mistake, message in [
        (lambda: Trainer(n_workers=0), "n_workers must be a whole number"),
        (lambda: Trainer(algorithm=Baseline), "algorithm must be an instance of Algorithm"),
        (lambda: Trainer().fit(lambda task: 1, [1]), r"takes \(task, resources\)"),
        (lambda: Trainer().fit("python agent.py", [1]), "a function, a class or a Command"),
        (lambda: Trainer().fit(plain, "tasks.jsonl"), "train_dataset must be a list of tasks"),
        (lambda: Trainer().fit(plain, []), "Baseline needs a train_dataset"),
        (lambda: Trainer().fit(lambda task, _: lock, [1]), "can't be sent to its workers"),
        (lambda: algo(lambda *, stor: 1), "can't be given 'stor'; by name it can have store"),
        (lambda: Command("python agent.py"), "args must be a list"),
        (lambda: Command(["./no-such-program"]), "doesn't exist"),
        (lambda: Baseline(span_verbosity="all"), "span_verbosity must be one of"),
        (lambda: LLM(model="m", endpoint="localhost:8000"), "must begin with http"),
        (
            lambda: Trainer(initial_resources={"m": LLM(model="./absent")}).fit(plain, [1]),
            "can't serve the model ./absent",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


@pytest.mark.parametrize(
    ("verbosity", "line"),
    [
        ("none", None),
        ("keys", "  rlfuse.reward(reward)"),
        ("key_values", "  rlfuse.reward(reward=4.0)"),
    ],
)
def test_baseline_runs_every_task_each_epoch_and_prints_it(capsys, verbosity, line):
    baseline = Baseline(n_epochs=2, train_split=0.75, span_verbosity=verbosity)
    means = Trainer(algorithm=baseline).fit(lambda task, _: 4 / task, [1, 0, 2, 4])
    lines = capsys.readouterr().out.splitlines()
    assert means == {"train": 3.0, "val": 1.0}
    assert lines.count("train 1: succeeded, reward 4") == 2
    assert sum(one.startswith("train 0: failed, ZeroDivisionError") for one in lines) == 2
    assert "  nothing to learn from: the agent made no model call through the proxy" in lines
    assert "train: mean reward 3 over 4 of 6 rollouts" in lines
    assert [one for one in lines if "rlfuse." in one][:1] == ([line] if line else [])


def test_baseline_keeps_the_queue_short(store, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda s: pauses.append(s) or sleep(s))
    lengths, enqueue = [], store.enqueue_rollout

    async def watched(*args):
        lengths.append(len(await store.query_rollouts(status=["queuing"])) + 1)
        return await enqueue(*args)

    store.enqueue_rollout = watched
    trainer = Trainer(algorithm=Baseline(max_queue_length=2, polling_interval=0.012), store=store)
    means = trainer.fit(lambda task, _: time.sleep(0.03) or task, range(8), [10])
    assert (means, max(lengths)) == ({"train": 3.5, "val": 10}, 2)
    assert 0.012 in pauses
