"""What a run prints."""

import re
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlfuse.rollout._records import Group
from rlfuse.train._metrics import equal_share, mean_reward, truncated_share
from rlfuse.train._plan import Plan
from rlfuse.train._records import Step

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RECENT_STEPS = 10
_BARREN_STEPS = 3


class Display:
    """A progress bar on a terminal, and a line per step anywhere else."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("", total=plan.steps)
        self._seconds: list[float] = []
        self._told_of_truncation = False
        self._has_learned = False
        self._before: Sequence[Group] = ()

    def say(self, text: str, style: str | None = None) -> None:
        """Print text as text: a model's output is neither markup nor a terminal command."""
        shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
        encoding = self._console.encoding
        self._console.print(shown.encode(encoding, "replace").decode(encoding), style=style)

    def baseline(self, validation: Sequence[Group]) -> None:
        self._before = validation
        self.say(f"Before training: {_score(validation)}")
        self._progress.start()

    def step(self, step: Step) -> None:
        self._seconds.append(sum(step.seconds.values()))
        left = (self._plan.steps - step.number) * fmean(self._seconds[-_RECENT_STEPS:])
        status = f"reward {mean_reward(step.groups):.2f}  {timedelta(seconds=round(left))} left"
        self._progress.update(self._bar, completed=step.number, description=status)
        if self._progress.disable:
            self.say(f"step {step.number}/{self._plan.steps}  {status}")
        self._warn(step)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def compare(self, after: Sequence[Group]) -> None:
        """Print both scores, and both answers to the task whose reward changed most."""
        old, new = max(
            zip(self._before, after, strict=True),
            key=lambda pair: abs(pair[1].trajectories[0].reward - pair[0].trajectories[0].reward),
        )
        self.say(f"\nPrompt: {old.task.prompt[-1]['content']}")
        for label, group in (("before:", old), ("after: ", new)):
            answer = group.trajectories[0]
            cut = ", cut off" if answer.truncated else ""
            text = answer.text.strip().replace("\n", "\n" + " " * 10)
            self.say(f"  {label} {text}  (reward {answer.reward:g}{cut})")
        self.say(f"\nBefore training: {_score(self._before)}", "bold")
        self.say(f"After training:  {_score(after)}", "bold")

    def _warn(self, step: Step) -> None:
        truncated = truncated_share(step.groups)
        if truncated >= 0.25 and not self._told_of_truncation:
            self._told_of_truncation = True
            self.say(
                f"Note: {truncated:.0%} of this step's answers hit the length limit "
                f"(rollout.max_new_tokens={self._plan.sampling.max_new_tokens}) and were scored "
                "as they stood.",
                "yellow",
            )
        self._has_learned |= equal_share(step.groups) < 1
        if step.number == min(_BARREN_STEPS, self._plan.steps) and not self._has_learned:
            self.say(
                "Note: so far all answers to a prompt have had the same reward, which leaves "
                "nothing to learn from. The tasks may be too hard or too easy for this model.",
                "yellow",
            )


def _score(groups: Sequence[Group]) -> str:
    rewards = [answer.reward for group in groups for answer in group.trajectories]
    mean = mean_reward(groups)
    score = f"accuracy {mean:.1%}" if set(rewards) <= {0, 1} else f"mean reward {mean:.3f}"
    truncated = truncated_share(groups)
    cut = f" ({truncated:.0%} of answers hit the length limit)" if truncated else ""
    return f"{score} on {len(groups)} validation tasks{cut}"
