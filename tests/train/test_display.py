from rlfuse.train._display import Display
from rlfuse.train._plan import Plan

from rlfuse.data import Task
from rlfuse.rollout._records import Group, Sampling, Trajectory
from rlfuse.train._records import Step, Update

PLAN = Plan(
    train=[],
    val=[],
    steps=4,
    prompts_per_step=1,
    group_size=2,
    sampling=Sampling(max_new_tokens=9),
    seed=0,
)


def groups(*rewards, text="", truncated=False):
    answers = tuple(
        Trajectory(
            tokens=(1,), sampled=(True,), logprobs=(0,), text=text, reward=r, truncated=truncated
        )
        for r in rewards
    )
    return [Group(task=Task(prompt=({"role": "user", "content": "[/q]"},)), trajectories=answers)]


def show_steps(step_groups):
    display = Display(PLAN)
    display.baseline(groups(0))
    update = Update(loss=0, grad_norm=0, backend="cpu")
    for number in (1, 2, 3):
        seconds = {"rollout": 40, "update": 25}
        display.step(
            Step(number=number, groups=step_groups, update=update, validation=None, seconds=seconds)
        )
    display.close()


def test_a_terminal_gets_a_bar_with_reward_and_time_left(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "100")
    show_steps(groups(0, 1))
    out = capsys.readouterr().out
    assert "\u2501" in out
    assert "reward 0.50  0:01:05 left" in out
    assert "Note" not in out


def test_cut_off_answers_and_equal_rewards_are_each_pointed_out_once(capsys):
    show_steps(groups(0, 0, truncated=True))
    out = capsys.readouterr().out
    assert out.count("hit the length limit (rollout.max_new_tokens=9)") == 1
    assert out.count("nothing to learn from") == 1


def test_model_text_is_neither_markup_nor_terminal_commands(capsys):
    display = Display(PLAN)
    display.baseline(groups(0, text="[bold]x[/nothing] :smile:"))
    display.compare(groups(0.5, text="\x1b[2Jgone"))
    out = capsys.readouterr().out
    assert "Prompt: [/q]" in out
    assert "[bold]x[/nothing] :smile:" in out
    assert r"\x1b[2Jgone" in out
    assert "Before training: accuracy 0.0%" in out
    assert "After training:  mean reward 0.500" in out
