import gc
import tracemalloc
from math import nan

import pytest

from rlfuse.train._reports._display import Display
from support.reports import step, summary


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")


def show(total, steps, done=0):
    display = Display(total)
    display.begin(summary(0), done)
    for one in steps:
        display.step(one)
    display.close()


@pytest.mark.usefixtures("terminal")
def test_a_terminal_gets_a_bar_with_reward_and_time_left(capsys):
    show(4, [step(number, summary(0, 1)) for number in (1, 2, 3)])
    out = capsys.readouterr().out
    assert "\u2501" in out
    assert "reward 0.50  0:01:05 left" in out
    assert "Note" not in out


@pytest.mark.usefixtures("terminal")
def test_the_bar_starts_at_the_checkpoint_and_the_baseline_is_said_once(capsys):
    display = Display(90)
    display.begin(summary(0), 50)
    display.begin(summary(0), 40)
    display.close()
    out = capsys.readouterr().out
    assert "50/90" in out
    assert "40/90" in out
    assert " 0/90" not in out
    assert out.count("Before training") == 1


def test_scheduled_validations_are_shown(capsys):
    validation = summary(1, 0, nan, metrics={"answer/truncated": 0.25}, notes=["it broke"])
    show(4, [step(1, summary(0)), step(2, summary(0), validation)])
    out = capsys.readouterr().out
    assert "step 1/4  reward 0.00  0:03:15 left" in out
    assert (
        "After step 2: accuracy 50.0% on 3 validation tasks "
        "(25% of answers hit the length limit; 1 without a reward)"
    ) in out
    assert "Note: it broke" in out


@pytest.mark.parametrize(("done", "times"), [(0, 1), (2, 0)])
def test_equal_rewards_from_the_start_are_pointed_out_once(done, times, capsys):
    equal = summary(0, metrics={"reward/equal_groups": 1})
    show(5, [step(number, equal) for number in range(done + 1, 6)], done)
    assert capsys.readouterr().out.count("nothing to learn from") == times


def test_notes_that_differ_in_detail_neither_flood_nor_hide_others(capsys):
    notes = [[f"{n} of 32 attempts failed, first row {n}", "always"] for n in range(1, 200)]
    show(200, [step(n, summary(0, notes=some)) for n, some in enumerate([*notes, ["new"]], 1)])
    out = capsys.readouterr().out
    assert [out.count(text) for text in ("attempts failed", "always", "Note: new")] == [3, 1, 1]
    assert out.count("won't be shown") == 1


def test_thousands_of_quick_steps_take_few_lines_and_no_memory(capfd):
    display = Display(4000)
    display.begin(summary(9, prompt=""), 0)

    def run(numbers):
        for number in numbers:
            note = "".join(chr(97 + int(digit)) for digit in str(number)) + "." * 500
            rollouts = summary(*[7] * (number == 5), prompt="", notes=[note])
            display.step(step(number, rollouts, seconds=0.001))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(range(1, 1001))
    tracemalloc.start()
    middle, end = run(range(1001, 2501)), run(range(2501, 4001))
    tracemalloc.stop()
    display.compare(summary(1, 0, prompt=""))
    out = capfd.readouterr().out
    assert end - middle < 20_000
    assert len(out.splitlines()) < 160
    assert "step 4000/4000  reward 7.00" in out
    assert "nan" not in out
    assert "before:" not in out
    assert "After training:  mean reward 0.500 on 2 validation episodes" in out


def test_model_text_is_neither_markup_nor_terminal_commands(capsys):
    display = Display(1)
    display.begin(summary(0, answer="[bold]x[/nothing] :smile:"), 0)
    display.compare(summary(0.5, answer="\x1b[2Jgone\ud800"))
    out = capsys.readouterr().out
    assert "Prompt: [/q]" in out
    assert "[bold]x[/nothing] :smile:" in out
    assert r"\x1b[2Jgone\ud800" in out
    assert "Before training: accuracy 0.0%" in out
    assert "After training:  mean reward 0.500" in out


def test_the_comparison_passes_over_missing_rewards(capsys):
    display = Display(1)
    display.begin(summary(nan, 0, 0), 0)
    display.compare(summary(0, 0, 1, answer="yes"))
    assert "yes  (reward 1)" in capsys.readouterr().out
