import json
import sys
from dataclasses import replace
from math import nan

import pytest

from rlfuse.config import build_config
from rlfuse.train._job import AttemptSummary
from rlfuse.train._reports._writers import MAX_CHARACTERS, open_writers
from support.reports import step, summary


def report(folder, settings, *stretches, rollouts=None):
    """Each stretch is the step that the run begins after, the last that it takes, and a loss."""
    with open_writers(build_config(settings), folder) as writers:
        for done, last, loss in stretches:
            for writer in writers:
                writer.begin(summary(0.25), done)
                for number in range(done + 1, last + 1):
                    validation = summary(1) if number % 2 == 0 else None
                    writer.step(step(number, rollouts or summary(0, 1), validation, loss=loss))


def samples_of(folder, attempts, count=4):
    report(
        folder, {"log.samples": count}, (0, 1, 0), rollouts=replace(summary(0), attempts=attempts)
    )
    return (folder / "samples" / "train-000001.txt").read_text(encoding="utf-8")


def names(folder):
    return sorted(path.stem for path in (folder / "samples").glob("*"))


def test_samples_are_the_first_failure_and_then_each_tasks_best_and_worst(tmp_path):
    rewards = [0.5, 0, 1, 0.5, 0.2, 0.9, 0.3, 0.3]
    attempts = [
        AttemptSummary(
            group=n // 4, reward=reward, prompt="Why?", answer=f"a{n}\n===", origin=f"row {n}"
        )
        for n, reward in enumerate(rewards)
    ]
    attempts[7] = replace(attempts[7], reward=nan, error="KeyError: 'x'", truncated=True)
    lines = samples_of(tmp_path, attempts).splitlines()
    assert lines[0].endswith("train, step 1, 4 of 8 attempts")
    assert [line for line in lines if line.startswith("===")] == [
        "=== row 7: no reward, cut off",
        "=== row 2: reward 1",
        "=== row 1: reward 0",
        "=== row 5: reward 0.9",
    ]
    assert lines[3:10] == [
        *["prompt:", "    Why?", "answer:", "    a7", "    ==="],
        *["error:", "    KeyError: 'x'"],
    ]


def test_an_episode_reads_turn_by_turn(tmp_path):
    transcript = [
        {"role": "user", "content": "2 + 2?"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]},
        {"role": "tool", "content": "é\x1b\ud800" + "x" * 10 * MAX_CHARACTERS + "end"},
    ]
    text = samples_of(tmp_path, [AttemptSummary(group=0, reward=1, transcript=transcript)])
    assert 'user:\n    2 + 2?\nassistant:\n    [tool_calls] [{"name": "add"}]\ntool:\n' in text
    assert r"é\x1b\ud800" in text
    assert "characters left out" in text
    assert text.endswith("end\n")
    assert len(text) < MAX_CHARACTERS + 500


def test_going_back_forgets_later_samples(tmp_path):
    report(tmp_path, {}, (0, 4, 0))
    report(tmp_path, {}, (2, 2, 0))
    assert names(tmp_path) == ["train-000001", "train-000002", "val-000000", "val-000002"]


def test_control_steps_write_no_samples_and_nor_does_a_count_of_0(tmp_path):
    report(tmp_path, {"log.samples": 0, "log.rollouts": 0}, (0, 2, 0))
    assert not list(tmp_path.iterdir())
    report(tmp_path, {}, (0, 3, 0), rollouts=summary(9, prompt=""))
    assert names(tmp_path) == ["val-000000", "val-000002"]


def test_tensorboard_has_each_step_once_after_a_restart_and_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    report(tmp_path, {"log.tensorboard": True}, (0, 1, 9), (0, 3, 1), (2, 5, 2))
    report(tmp_path, {"log.tensorboard": True}, (4, 6, 3))
    read = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = [(event.step, event.value) for event in read.Scalars("loss")]
    assert losses == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3), (6, 3)]
    rewards = [(event.step, event.value) for event in read.Scalars("val/reward")]
    assert rewards == [(0, 0.25), (2, 1), (4, 1), (6, 1)]
    assert not {"backend", "grad_norm", "step"} & set(read.Tags()["scalars"])


def wandb_records(path):
    """A log is a 7-byte header, then records behind a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, start = path.read_bytes(), 7
    assert len(data) < 32768  # one block, so no record is split
    while start < len(data):
        end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
        yield Record.FromString(data[start + 7 : end])
        start = end


def test_wandb_has_one_run_with_each_step_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for place in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{place}_DIR", str(tmp_path / place))
    wandb = pytest.importorskip("wandb")
    settings = {"log.wandb": True, "log.wandb_project": "sums"}
    try:
        report(tmp_path, settings, (0, 3, 1), (2, 4, 2))
        report(tmp_path, settings, (2, 5, 3))
    finally:
        wandb.teardown()

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = {(r.run.run_id, r.run.project, r.run.display_name) for r in records if r.HasField("run")}
    assert [run[1:] for run in runs] == [("sums", tmp_path.name)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    losses = [(row["_step"], row.get("loss")) for row in rows]
    assert losses == [(0, None), (1, 1), (2, 1), (3, 1), (4, 2), (5, 3)]
    assert rows[0]["val/reward"] == 0.25


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb"])
def test_a_tracker_that_is_not_installed_is_named_with_the_config(tracker, monkeypatch):
    monkeypatch.setitem(sys.modules, tracker, None)
    with pytest.raises(ValueError, match=rf"log.{tracker} needs .*rlfuse\[{tracker}\]"):
        build_config({f"log.{tracker}": True})


def test_a_wandb_key_needs_wandb():
    with pytest.raises(ValueError, match=r"log\.wandb_name needs log\.wandb=true"):
        build_config({"log.wandb_name": "a"})
