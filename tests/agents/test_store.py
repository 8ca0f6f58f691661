import asyncio
import gc
import multiprocessing
import os
import signal
import sqlite3
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rlfuse.agents import LLM, PromptTemplate, RolloutConfig, Span, Store, TrajectoryAdapter


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def ids(rollout):
    return rollout.rollout_id, rollout.attempt.attempt_id


def span(rollout, name="step", **attributes):
    rollout_id, attempt_id = ids(rollout)
    return Span(rollout_id=rollout_id, attempt_id=attempt_id, name=name, attributes=attributes)


async def reread(store, rollout):
    [found] = await store.query_rollouts(rollout_ids=[rollout.rollout_id])
    return found


async def whole_rollout(store, task):
    await store.enqueue_rollout(task)
    rollout = await store.dequeue_rollout()
    await store.add_span(span(rollout, task=task))
    await store.update_attempt(*ids(rollout), "succeeded")
    return rollout


async def test_a_rollout_goes_through_its_states_in_queue_order(store):
    first = await store.enqueue_rollout(input={"n": np.int64(1)}, mode="train", metadata={"a": 2})
    second = await store.enqueue_rollout("second")
    assert (first.status, first.attempt, first.input) == ("queuing", None, {"n": 1})

    taken = await store.dequeue_rollout()
    assert (taken.rollout_id, taken.metadata) == (first.rollout_id, {"a": 2})
    assert taken.status == taken.attempt.status == "preparing"
    added = [await store.add_span(span(taken, name)) for name in "ba"]
    assert (await reread(store, first)).status == "running"
    assert added[0].sequence_id < added[1].sequence_id
    assert await store.query_spans(first.rollout_id) == added

    both = [second.rollout_id, first.rollout_id]
    assert await store.wait_for_rollouts(rollout_ids=both, timeout=0.01) == []
    await store.update_attempt(*ids(taken), "succeeded")
    [done] = await store.wait_for_rollouts(rollout_ids=both, timeout=0.01)
    assert (done.rollout_id, done.status) == (first.rollout_id, "succeeded")
    assert await store.query_rollouts(status=["queuing"]) == [second]
    assert await store.query_rollouts(limit=1, offset=1) == [second]

    waiting = asyncio.create_task(store.wait_for_rollouts(rollout_ids=both))
    await asyncio.sleep(0.01)
    await store.cancel_rollout(second.rollout_id)
    assert [one.status for one in await waiting] == ["cancelled", "succeeded"]
    assert await store.dequeue_rollout() is None
    assert (await store.cancel_rollout(first.rollout_id)).status == "succeeded"


@pytest.mark.parametrize(("condition", "attempts"), [(["failed"], 3), (["timeout"], 1), ([], 1)])
async def test_retries_follow_the_condition_and_the_limit(store, condition, attempts):
    config = RolloutConfig(max_attempts=3, retry_condition=condition)
    rollout = await store.enqueue_rollout(0, config=config)
    while taken := await store.dequeue_rollout():
        await store.update_attempt(*ids(taken), "failed", "half a pair: \ud800")
    history = await store.query_attempts(rollout.rollout_id)
    assert [one.sequence_id for one in history] == list(range(1, attempts + 1))
    assert history[-1].error == "half a pair: \\ud800"
    assert (await reread(store, rollout)).status == "failed"


async def test_heartbeats_hold_off_unresponsive_but_not_the_timeout(store, clock):
    config = RolloutConfig(timeout_seconds=25, unresponsive_seconds=10)
    for _ in range(2):
        await store.enqueue_rollout(0, config=config)
    lively, silent = await store.dequeue_rollout(), await store.dequeue_rollout()
    clock[0] += 9
    assert await store.add_span(span(lively))
    clock[0] += 9
    assert await store.update_attempt(*ids(lively))
    assert (await reread(store, silent)).attempt.status == "unresponsive"
    clock[0] += 8
    assert await store.update_attempt(*ids(lively), "succeeded") is None
    late = await reread(store, lively)
    assert (late.status, late.attempt.status) == ("failed", "timeout")


async def test_a_superseded_attempt_changes_nothing(store, clock):
    await store.enqueue_rollout(0, config=RolloutConfig(timeout_seconds=5, max_attempts=2))
    old = await store.dequeue_rollout()
    await store.add_span(span(old, "early"))
    clock[0] += 6
    assert (await reread(store, old)).status == "requeuing"
    new = await store.dequeue_rollout()
    await store.add_span(span(new, "new"))

    before = list(store._db.iterdump())
    clock[0] += 1
    assert await store.add_span(span(old, "late")) is None
    for status in ("running", "succeeded", "failed"):
        assert await store.update_attempt(*ids(old), status) is None
    store._conclude(old.attempt, 1.0, None)
    assert list(store._db.iterdump()) == before
    assert [one.name for one in await store.query_spans(old.rollout_id)] == ["early", "new"]
    assert [one.name for one in await store.query_spans(old.rollout_id, "latest")] == ["new"]


async def test_a_rollout_keeps_the_resources_that_it_was_queued_with(store):
    assert await store.get_latest_resources() is None
    llm = LLM(model="m", endpoint="http://127.0.0.1:9/v1", api_key="hush-hush")
    first = {"prompt": PromptTemplate(template="{q}"), "llm": llm, "k": {"llm": [1]}}
    await store.update_resources("v1", first)
    pinned = await store.enqueue_rollout(0)
    await store.update_resources("v1", {"k": 2})
    other = await store.add_resources({"k": 3})

    assert await store.get_resources(pinned) == first
    assert await store.get_resources(await store.enqueue_rollout(0, resources_id="v1")) == {"k": 2}
    assert (await store.enqueue_rollout(0)).resources_id == other.resources_id
    assert await store.get_latest_resources() == other
    assert "hush-hush" not in "".join(store._db.iterdump()) + repr(llm)


async def test_text_stays_text(store):
    text = '\'); DROP TABLE rollouts; -- \0 "%s" {} ü'
    await store.update_resources(text, {text: text})
    await store.enqueue_rollout(text, resources_id=text, metadata={text: text})
    taken = await store.dequeue_rollout()
    await store.add_span(span(taken, text))
    assert (taken.input, taken.resources_id, taken.metadata) == (text, text, {text: text})
    assert (await store.query_spans(taken.rollout_id))[0].name == text
    assert await store.query_rollouts(rollout_ids=[text]) == []


async def test_bad_calls_name_their_cause_and_store_nothing(store):
    for call, message in [
        (store.enqueue_rollout({"x": object()}), "a task must be made of .* it holds a object"),
        (store.enqueue_rollout(0, mode="eval"), "mode must be one of train, val, test"),
        (store.enqueue_rollout(0, resources_id="v9"), "no resources 'v9'"),
        (store.wait_for_rollouts(rollout_ids=["nope"]), "no rollout 'nope'"),
        (store.query_spans("nope"), "no rollout 'nope'"),
        (store.query_rollouts(status=["done"]), "status must be one of"),
        (store.add_resources({"f": print}), "a resource that isn't an LLM"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            await call
    assert await store.query_rollouts() == []
    for bad in ({"timeout_seconds": None}, {"max_attempts": 0}, {"retry_condition": ["lost"]}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            RolloutConfig(**bad)


def test_threads_and_connections_never_take_the_same_rollout(store):
    async def fill():
        return [(await store.enqueue_rollout(number)).input for number in range(120)]

    async def drain(own):
        taken = []
        while rollout := await own.dequeue_rollout():
            taken.append(rollout.input)
        return taken

    queued = asyncio.run(fill())
    with Store(store.path) as other, ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(lambda own: asyncio.run(drain(own)), [store, other] * 2))
    assert sorted(number for share in shares for number in share) == queued


def test_what_was_acknowledged_survives_kill_9(tmp_path):
    path, context = tmp_path / "store.db", multiprocessing.get_context("fork")

    async def write(pipe):
        store = Store(path)
        while True:
            while taken := await store.dequeue_rollout():  # left by the last kill
                await store.cancel_rollout(taken.rollout_id)
            pipe.send((await whole_rollout(store, "x" * 5000)).rollout_id)

    acknowledged = []
    for count in (3, 40, 150):  # the last is past a checkpoint of the log
        ours, theirs = context.Pipe(duplex=False)
        writer = context.Process(target=lambda pipe=theirs: asyncio.run(write(pipe)))
        writer.start()
        theirs.close()
        acknowledged += [ours.recv() for _ in range(count)]
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        with pytest.raises(EOFError):  # noqa: PT012
            while True:
                acknowledged.append(ours.recv())

    async def read(store):
        done = await store.wait_for_rollouts(rollout_ids=acknowledged, timeout=0)
        assert [one.status for one in done] == ["succeeded"] * len(acknowledged)
        assert all([len(await store.query_spans(one)) == 1 for one in acknowledged])

    with Store(path) as store:
        assert store._db.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
        asyncio.run(read(store))


async def test_neither_memory_nor_work_grows_with_history(store):
    async def cost(count):
        """Python's live bytes afterwards, and SQLite's instructions per rollout."""
        steps = [0]
        store._db.set_progress_handler(lambda: steps.append(steps.pop() + 1), 50)
        for _ in range(count):
            await store.add_resources({"prompt": "p" * 500})
            rollout = await whole_rollout(store, "x" * 2000)
            await store.wait_for_rollouts(rollout_ids=[rollout.rollout_id])
            await store.query_spans(rollout.rollout_id)
            await store.query_rollouts(status=["queuing"])
        gc.collect()
        return tracemalloc.get_traced_memory()[0], steps[0] / count

    tracemalloc.start()
    try:
        early_bytes, early_steps = await cost(100)
        late_bytes, late_steps = await cost(400)
    finally:
        tracemalloc.stop()
    assert late_bytes - early_bytes < 20_000  # one id kept per rollout would be 35,000
    assert late_steps < 1.1 * early_steps
    # SQLite's own memory is its page cache, of at most this many KiB.
    assert store._db.execute("PRAGMA cache_size").fetchone()[0] == -2000


async def test_a_store_of_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((Path(__file__).parent / "store_v1.sql").read_text())
    with Store(tmp_path / "old.db") as store:
        done, waiting = await store.query_rollouts()
        assert (done.status, done.input, done.mode) == ("succeeded", {"q": "2 + 2?"}, "train")
        attempts = await store.query_attempts(done.rollout_id)
        assert [(one.status, one.error) for one in attempts] == [
            ("failed", "boom"),
            ("succeeded", None),
        ]
        assert await store.get_resources(done) == {
            "main_llm": LLM(model="m", sampling_parameters={"temperature": 0.5}),
            "prompt": PromptTemplate(template="{q}"),
            "tries": 3,
        }
        trajectory = TrajectoryAdapter().adapt(done, await store.query_spans(done.rollout_id))
        assert (trajectory.reward, trajectory.text) == (1.0, "4")
        assert trajectory.segments[0].tokens == (1, 5, 9, 2)
        assert (await store.dequeue_rollout()).rollout_id == waiting.rollout_id


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "not a database"),
        ("CREATE TABLE notes (text)", "another program's database"),
        (
            "CREATE TABLE t (x); PRAGMA application_id = 1919706739; PRAGMA user_version = 2",
            "its format is 2, newer than 1",
        ),
    ],
)
def test_other_files_are_refused_and_left_alone(tmp_path, script, message):
    path = tmp_path / "other"
    if script is None:
        path.write_text("my notes\n" * 100)
    else:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        Store(path)
    assert path.read_bytes() == before
