"""A step's rollouts, and the page that shows them."""

import base64
import json
import math
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from rlfuse.cli import main
from rlfuse.config import build_config
from rlfuse.train import run_job
from rlfuse.train._job import AttemptSummary
from rlfuse.train._reports import _page
from rlfuse.train._reports._writers import open_writers
from support.in_process import InProcess, make_job
from support.reports import step, summary
from support.runs import metrics_of
from support.tiny_models import save_checkpoint

MARKUP = '</script><!--<script>document.title="ran"</script><img src=x onerror="document.title=1">'
TEXT = f"{MARKUP} $rows \u2028 \u7b54\n\n=== row 9: reward 9\nprompt:\n    end"


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def rows_in(page):
    return json.loads(page.read_text().partition('id="rows">')[2].partition("</script>")[0])


def judge(solution_str, ground_truth, **_):
    """Only the tasks of one source have rewards that differ."""
    score = sum(map(ord, solution_str)) % 7 if ground_truth == "1" else 9
    return {"score": score, "why": f"saw {solution_str}", "more": [np.int64(2), math.nan, {1}]}


def test_a_run_writes_its_rollouts_and_validates_by_source(tmp_path, capsys):
    tasks = [{"prompt": f"p{n}", "answer": n % 2, "data_source": "ab"[n % 2]} for n in range(4)]
    run = tmp_path / "run"
    settings = {
        "model.path": save_checkpoint(tmp_path),
        "run.dir": str(run),
        "train.prompts_per_step": 4,
        "algorithm": {"name": "dr_grpo", "num_generations": 4, "dynamic_sampling": True},
        "algorithm.max_sampling_rounds": 1,
        "rollout.max_new_tokens": 3,
        "reward": {"workers": 0, "parts": {"format": 0.5}},
        "log.rollouts_every": 2,
    }
    for steps in (3, 4):  # the second resumes
        given = settings | {"train.steps": steps}
        run_job(make_job(given, train_data=tasks, val_data=tasks, reward=judge), InProcess())
    names = sorted(path.stem for path in (run / "rollouts").iterdir())
    assert names == [
        *(f"train-00000{n}" for n in (2, 4)),
        *(f"val-00000{n}" for n in (0, 3, 4)),
    ]

    rows, logged = lines(run / "rollouts/train-000004.jsonl"), metrics_of(run)[-1]
    assert len(rows) == 16
    assert fmean(row["tokens"] for row in rows) == logged["answer/tokens"]
    assert fmean(row["finish_reason"] == "length" for row in rows) == logged["answer/truncated"]
    for row in rows:
        n = int(row["prompt"][1])
        assert (row["task"], row["step"]) == (f"the data set, row {n + 1}", 4)
        assert (row["ground_truth"], row["data_source"]) == (str(n % 2), "ab"[n % 2])
        assert row["reward_parts"] == {"judge": row["reward"], "format": 0}
        details = {"why": f"saw {row['reply']}", "more": [2, None, [1]]}
        assert row["reward_details"] == {"judge": details}
        mean = fmean(other["reward"] for other in rows if other["group"] == row["group"])
        # Dynamic sampling left out the groups whose rewards are equal.
        assert row["advantage"] == (pytest.approx(row["reward"] - mean) if n % 2 else None)

    validated = lines(run / "rollouts/val-000004.jsonl")
    of_b = fmean(row["reward"] for row in validated if row["data_source"] == "b")
    assert (logged["val/reward/source/a"], logged["val/reward/source/b"]) == (9, of_b)
    assert f"by source: a 9.000, b {of_b:.3f}" in capsys.readouterr().out


def write_run(folder, **settings):
    """Three steps, each with a group of two, an episode and a failure."""
    common = {"prompt": MARKUP, "answer": TEXT, "origin": "row 1", "source": MARKUP}
    parts = {"judge": {"score": 1, MARKUP: MARKUP}, "format": {"score": None}}
    turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": TEXT, "n": 2}]
    attempts = [
        AttemptSummary(group=0, reward=1, ground_truth=MARKUP, reward_parts=parts, **common),
        AttemptSummary(group=0, reward=0, truncated=True, finish_reason="length", **common),
        AttemptSummary(group=1, reward=0.5, origin="row 2", source="b", transcript=turns),
        AttemptSummary(group=2, reward=math.nan, origin="row 3", source="b", error=MARKUP),
    ]
    metrics = {"answer/truncated": 0.75, f"reward/part/{MARKUP}$_": 1}
    rollouts = replace(summary(0.5, metrics=metrics), attempts=attempts)
    steps = [step(number, rollouts) for number in (1, 2, 3)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(x.metrics()) + "\n" for x in steps))
    with open_writers(build_config({"log": settings}), folder) as writers:
        for writer in writers:
            for one in steps:
                writer.step(one)
    return writers


def test_going_back_forgets_later_rollouts_and_a_key_sets_how_many(tmp_path):
    for writer in write_run(tmp_path, rollouts=3):
        writer.begin(summary(0), 1)
    (path,) = (tmp_path / "rollouts").iterdir()
    first, _, episode = lines(path)
    assert (first["step"], first["reply"], episode["transcript"][1]["content"]) == (1, TEXT, TEXT)


def test_the_page_holds_text_as_text_and_samples_stand_in(tmp_path, monkeypatch):
    write_run(tmp_path, rollouts_every=3)
    with (tmp_path / "rollouts/train-000003.jsonl").open("a") as file:
        file.write('{"torn": ')
    assert main(["report", str(tmp_path)]) == 0
    page = tmp_path / "report.html"
    assert page.read_text().count("<script") == 2
    assert page.read_text().count("<img") == 1
    assert "Most replies are cut off" in page.read_text()

    def seen(number):
        fields = ("task", "reward", "truncated", "reply", "error")
        rows = [row for row in rows_in(page) if row["step"] == number]
        return {(*map(row.get, fields), len(row["transcript"])) for row in rows}

    assert len(seen(3)) == 4
    assert seen(2) == seen(3)

    monkeypatch.setattr(_page, "MAX_BYTES", 1)
    monkeypatch.setattr(_page, "_curves", lambda *_: "")
    assert {row["step"] for row in rows_in(_page.write_report(tmp_path))} == {3}
    assert "1 of the run's 3 files" in page.read_text()


def test_a_released_run_opens_and_a_wrong_folder_is_named(tmp_path, capsys):
    released = Path(__file__).parents[2] / "stored/v1/ppo"
    assert main(["report", str(released), "-o", str(tmp_path / "new/a.html")]) == 0
    assert "Up to step 2." in (tmp_path / "new/a.html").read_text()
    assert main(["report", str(tmp_path)]) == 1
    assert "metrics.jsonl doesn't exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, []),
        ({"reward/equal_groups": [0.2] * 10 + [1] * 10}, ["Every group's rewards are equal"]),
        ({"reward/equal_groups": [1] * 10 + [0.2] * 10}, []),
        ({"reward/equal_groups": [1], "critic/loss": [1]}, []),
        ({"answer/truncated": [0.6]}, ["Most replies are cut off"]),
        ({"entropy": [2, 1.5, 1, 0.5, 0.1]}, ["Entropy is collapsing"]),
        ({"reward/missing": [3]}, ["Rewards are missing"]),
        ({"skipped_updates": [1, 0]}, ["Updates were skipped"]),
    ],
)
def test_troubles(changed, expected):
    healthy = {"reward/equal_groups": [0.5], "answer/truncated": [0.4], "entropy": [2, 1]}
    curves = {"answer/tokens": [9], "reward/mean": [0], **healthy, **changed}
    history = {name: dict(enumerate(values)) for name, values in curves.items()}
    assert [name for name, _ in _page.troubles(history)] == expected


@contextmanager
def browser(page, profile):
    """Give a function that sends a DevTools command to Chromium, which has `page` open."""
    options = [
        *("--headless", "--no-sandbox", "--remote-debugging-pipe", f"--user-data-dir={profile}"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--no-proxy-server", "--window-size=1400,1500"),
    ]
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null', "-", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        session, events = {}, []

        def receive():
            return json.loads(b"".join(iter(lambda: process.stdout.read(1) or b"\0", b"\0")))

        def send(method, **params):
            request = {"id": 1, "method": method, "params": params, **session}
            os.write(process.stdin.fileno(), json.dumps(request).encode() + b"\0")
            while "id" not in (reply := receive()):
                events.append(reply)
            return reply["result"]

        try:
            target = send("Target.createTarget", url="about:blank")
            session |= send("Target.attachToTarget", **target, flatten=True)
            for domain in ("Page", "Network", "Log", "Runtime"):
                send(f"{domain}.enable")
            events.clear()
            send("Page.navigate", url=page.as_uri())
            while not any(event["method"] == "Page.loadEventFired" for event in events):
                events.append(receive())
            yield send, events
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(tmp_path):
    write_run(tmp_path)
    page = _page.write_report(tmp_path)
    with browser(page, tmp_path / "profile") as (send, events):

        def value(code):
            return send("Runtime.evaluate", expression=code, returnByValue=True)["result"]["value"]

        def shown(**choices):
            return value(
                f"form.reset(); for (const [name, x] of Object.entries({json.dumps(choices)})) "
                "form.elements[name].value = x; form.step.dispatchEvent("
                "new Event('input', {bubbles: true})); main.querySelectorAll('article').length"
            )

        assert [shown(), shown(step=2), shown(data_source=MARKUP), shown(least=0.5)] == [
            12,
            4,
            6,
            6,
        ]
        assert [shown(most=0), shown(truncated="true"), shown(truncated="false")] == [3, 3, 9]
        assert shown(step=3, data_source="b", least=0) == 1

        shown(step=1)
        texts = value("[...document.querySelectorAll('pre')].map((x) => x.textContent)")
        assert (texts.count(TEXT), texts.count(MARKUP), texts.count(f"{TEXT}\n[n] 2")) == (2, 4, 1)
        first, second = value("[...main.querySelectorAll('article')].map((x) => x.offsetTop)")[:2]
        assert first == second  # side by side
        assert value("document.title").endswith("rlfuse report")
        assert value("[...document.images].map((x) => x.naturalWidth > 0)") == [True]
        picture = send("Page.captureScreenshot")["data"]
        (tmp_path / "page.png").write_bytes(base64.b64decode(picture))

    assert not [x for x in events if x["method"] in ("Log.entryAdded", "Runtime.exceptionThrown")]
    asked = [x["params"]["request"]["url"] for x in events if "request" in x["params"]]
    assert [url for url in asked if not url.startswith("data:")] == [page.as_uri()]
