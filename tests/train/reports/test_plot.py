import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from rlfuse.cli import main
from rlfuse.train._reports._plot import draw, read_history


def write_run(name, rewards, tail="", **last):
    rows = [{"step": n, "reward/mean": r, "backend": "cpu"} for n, r in enumerate(rewards, 1)]
    rows[-1].update(last)
    run = Path(name)
    run.mkdir(parents=True)
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    (run / "run.json").write_text('{"format_version": 1, "val_reward_before": 0.25}')
    return run


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [
        write_run("a/run", [0, None, 0.5, 1], '{"step": 5, "rew', **{"val/reward": 0.75}),
        write_run("_$b^$/run", [0.5, 0.25], entropy=2.0),
    ]


def curves(figure):
    return {
        axes.get_title(): [line.get_xydata().tolist() for line in axes.lines]
        for axes in figure.axes
    }


def test_each_run_is_a_line_in_each_panel(runs):
    figure = draw(runs)
    assert curves(figure) == {
        "reward/mean": [[[1, 0], [3, 0.5], [4, 1]], [[1, 0.5], [2, 0.25]]],
        "val/reward": [[[0, 0.25], [4, 0.75]], [[0, 0.25]]],
        "entropy": [[], [[2, 2]]],
    }
    assert [text.get_text() for text in figure.legends[0].texts] == ["a/run", "_$b^$/run"]


def test_smoothing_is_a_trailing_mean_over_the_raw_curve(runs):
    assert curves(draw(runs[:1], metrics=["rew*"], smooth=2)) == {
        "reward/mean, mean of 2": [[[1, 0], [3, 0.5], [4, 1]], [[1, 0], [3, 0.25], [4, 0.75]]]
    }


def test_another_metric_can_be_the_horizontal_axis(runs):
    figure = draw(runs[:1], metrics=["val/reward"], x="reward/mean")
    assert curves(figure) == {"val/reward": [[[0, 0.25], [1, 0.75]]]}


def test_the_command_writes_a_png(runs):
    assert main(["plot", "a/run"]) == 0
    assert main(["plot", *map(str, runs), "-m", "entropy", "-o", "new/b.png"]) == 0
    assert imread("a/run/plot.png").std() > 0
    assert imread("new/b.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "metrics.jsonl doesn't exist"),
        (["a/run", "-m", "reward/man"], "did you mean reward/mean?"),
        (["a/run", "--labels", "x", "y"], "one for each of the 1 runs"),
        (["a/run", "--smooth", "0"], "at least 1"),
        (["a/run", "-x", "entropy"], "a/run has no entropy"),
        (["a/run", "-o", "a/run/metrics.jsonl"], "must end in .png"),
        (["damaged"], "metrics.jsonl, line 2: expected a JSON object"),
    ],
)
def test_a_mistake_is_explained(arguments, message, capsys):
    write_run("damaged", [0], "oops\n{}")
    assert main(["plot", *arguments]) == 1
    assert message in capsys.readouterr().err


@given(cut=st.integers(0, 200), noise=st.binary(max_size=4))
def test_a_file_cut_anywhere_gives_its_whole_lines(runs, cut, noise):
    whole = (runs[0] / "metrics.jsonl").read_bytes()
    Path("cut.jsonl").write_bytes(whole[:cut] + noise.replace(b"\n", b""))
    history = read_history(Path("cut.jsonl"))
    assert set(range(1, whole[:cut].count(b"\n") + 1)) <= history["step"].keys()
    assert all(math.isfinite(value) for values in history.values() for value in values.values())
