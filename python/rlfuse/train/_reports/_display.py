"""What a run prints."""

import re
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlfuse.train._records import Step, Summary

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RECENT_STEPS = 10
_BARREN_STEPS = 3


class Display:
    """A progress bar on a terminal, and a line per step anywhere else."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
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
        self._bar = self._progress.add_task("", total=steps)
        self._seconds: list[float] = []
        self._told: set[str] = set()
        self._has_learned = False
        self._before = Summary(metrics={}, attempts=())

    def say(self, text: str, style: str | None = None) -> None:
        """Print text as text: a model's output is neither markup nor a terminal command."""
        shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
        encoding = self._console.encoding
        self._console.print(shown.encode(encoding, "replace").decode(encoding), style=style)

    def begin(self, baseline: Summary, done: int) -> None:
        self._before = baseline
        self.say(f"Before training: {_score(baseline)}")
        self._progress.start()

    def step(self, step: Step) -> None:
        self._seconds.append(sum(step.seconds.values()))
        left = (self._steps - step.number) * fmean(self._seconds[-_RECENT_STEPS:])
        status = f"reward {step.rollouts.reward:.2f}  {timedelta(seconds=round(left))} left"
        self._progress.update(self._bar, completed=step.number, description=status)
        if self._progress.disable:
            self.say(f"step {step.number}/{self._steps}  {status}")
        self._warn(step)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def compare(self, after: Summary) -> None:
        """Print both scores, and both answers to the task whose reward changed most."""
        old, new = max(
            zip(self._before.attempts, after.attempts, strict=True),
            key=lambda pair: abs(pair[1].reward - pair[0].reward),
        )
        self.say(f"\nPrompt: {old.prompt}")
        for label, answer in (("before:", old), ("after: ", new)):
            cut = ", cut off" if answer.truncated else ""
            text = answer.answer.strip().replace("\n", "\n" + " " * 10)
            self.say(f"  {label} {text}  (reward {answer.reward:g}{cut})")
        self.say(f"\nBefore training: {_score(self._before)}", "bold")
        self.say(f"After training:  {_score(after)}", "bold")

    def _warn(self, step: Step) -> None:
        for note in (*step.rollouts.notes, *step.update.notes):
            if note not in self._told:
                self._told.add(note)
                self.say(f"Note: {note}", "yellow")
        self._has_learned |= step.rollouts.metrics.get("reward/equal_groups", 0) < 1
        if step.number == min(_BARREN_STEPS, self._steps) and not self._has_learned:
            self.say(
                "Note: so far all answers to a prompt have had the same reward, which leaves "
                "nothing to learn from. The tasks may be too hard or too easy for this model.",
                "yellow",
            )


def _score(summary: Summary) -> str:
    rewards = [attempt.reward for attempt in summary.attempts]
    mean = summary.reward
    score = f"accuracy {mean:.1%}" if set(rewards) <= {0, 1} else f"mean reward {mean:.3f}"
    truncated = summary.metrics.get("answer/truncated")
    cut = f" ({truncated:.0%} of answers hit the length limit)" if truncated else ""
    return f"{score} on {len(rewards)} validation tasks{cut}"
