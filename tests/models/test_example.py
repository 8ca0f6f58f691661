import importlib.util
from pathlib import Path

import pytest

from support.tiny_models import save_checkpoint


@pytest.fixture
def example():
    path = Path(__file__).parents[2] / "examples" / "grpo.py"
    spec = importlib.util.spec_from_file_location("grpo_example", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(example, tmp_path, capsys):
    """Run the script on a reward that a tiny model can learn, and return its two columns."""
    example.reward = lambda text, answer: sum(map(str.isdigit, text)) / example.MAX_NEW_TOKENS
    model = save_checkpoint(tmp_path)

    def run(*arguments):
        example.main(["--model", model, *arguments])
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        return [float(line[3]) for line in lines], [float(line[5]) for line in lines]

    return run


def test_the_script_learns(run):
    rewards, _ = run("--steps", "25", "--lr", "0.01")
    assert rewards[0] < 0.3
    assert rewards[-1] > 0.7


def test_accumulation_leaves_the_gradient_as_it_is(run):
    _, whole = run("--steps", "1", "--micro-batch", "32")
    _, accumulated = run("--steps", "1", "--micro-batch", "5")
    assert whole[0] > 0.01
    assert accumulated == pytest.approx(whole, abs=2e-5)


def test_the_reward_reads_the_last_number(example):
    assert [example.reward(text, "7") for text in ("3 + 4 = 7.", "7, or 17", "")] == [1, 0, 0]
