"""What a run prints."""

import math
import re
from collections import deque
from collections.abc import Iterable
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlfuse.train._records import Attempt, Step, Summary
from rlfuse.train._reports._text import has_text, is_language, outcome, printable, score, shortened

_RECENT_STEPS = 10
_BARREN_STEPS = 3
_LINES = 100  # without a terminal, quick steps get about this many lines in all
_QUIET_SECONDS = 5  # and slower ones a line this often
_CHARACTERS = 2000
_NOTE_KINDS = 50
_NOTES_OF_A_KIND = 3


class Display:
    """A progress bar on a terminal, and lines anywhere else."""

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
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._quiet = math.inf
        self._reward = ""
        self._told: dict[str, set[str]] = {}
        self._has_learned = False
        self._before: Summary | None = None

    def say(self, text: str, style: str | None = None) -> None:
        """Print text as text: a model's output is neither markup nor a terminal command."""
        encoding = self._console.encoding
        shown = printable(text).encode(encoding, "replace").decode(encoding)
        self._console.print(shown, style=style)

    def note(self, notes: Iterable[str]) -> None:
        """Show each note once, and only the first few of those that begin alike."""
        for note in notes:
            text = shortened(note, _CHARACTERS)
            kind = re.sub(r"\d[\d.,]*", "0", text)[:30]
            if kind not in self._told and len(self._told) == _NOTE_KINDS:
                continue
            told = self._told.setdefault(kind, set())
            if text in told or len(told) == _NOTES_OF_A_KIND:
                continue
            told.add(text)
            if len(told) == _NOTES_OF_A_KIND:
                text += " (more notes like this won't be shown)"
            elif len(told) == 1 and len(self._told) == _NOTE_KINDS:
                text += " (notes of other kinds won't be shown)"
            self.say(f"Note: {text}", "yellow")

    def begin(self, baseline: Summary, done: int) -> None:
        if self._before is None:
            self.say(f"Before training: {score(baseline)}")
            self._has_learned = done > 0  # the earlier steps aren't known
        self._before = baseline
        self.note(baseline.notes)
        self._progress.update(self._bar, completed=done)
        if not self._progress.disable:
            self._progress.start()

    def step(self, step: Step) -> None:
        self._advance(step)
        if step.validation and step.number < self._steps:  # `compare` shows the last
            self.say(f"After step {step.number}: {score(step.validation)}")
        self.note([*step.rollouts.notes, *step.update.notes])
        self.note(step.validation.notes if step.validation else ())
        self._has_learned |= step.rollouts.metrics.get("reward/equal_groups", 0) < 1
        if step.number == min(_BARREN_STEPS, self._steps) and not self._has_learned:
            barren = (
                "so far all answers to a prompt have had the same reward, which leaves "
                "nothing to learn from. The tasks may be too hard or too easy for this model."
            )
            self.note([barren])

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def compare(self, after: Summary) -> None:
        """Print both scores, and both answers to the task whose reward changed most."""
        before = self._before
        pairs = zip(before.attempts if before else (), after.attempts, strict=False)
        if pair := max((pair for pair in pairs if has_text(pair[0])), key=_change, default=None):
            heading = "Prompt" if is_language(after) else "Episode"
            self.say(f"\n{heading}: {shortened(pair[0].prompt, _CHARACTERS)}")
            for label, attempt in zip(("before:", "after: "), pair, strict=True):
                text = shortened(attempt.answer.strip(), _CHARACTERS).replace("\n", "\n" + " " * 10)
                self.say(f"  {label} {text}  ({outcome(attempt)})")
        if before:
            self.say(f"\nBefore training: {score(before)}", "bold")
        self.say(f"After training:  {score(after)}", "bold")

    def _advance(self, step: Step) -> None:
        self._seconds.append(sum(step.seconds.values()))
        self._quiet += self._seconds[-1]
        if math.isfinite(step.rollouts.reward):  # a control step may end no episode
            self._reward = f"reward {step.rollouts.reward:.2f}  "
        left = (self._steps - step.number) * fmean(self._seconds)
        status = f"{self._reward}{timedelta(seconds=round(left))} left"
        self._progress.update(self._bar, completed=step.number, description=status)
        is_due = (self._steps - step.number) % max(self._steps // _LINES, 1) == 0
        if self._progress.disable and (is_due or self._quiet >= _QUIET_SECONDS):
            self.say(f"step {step.number}/{self._steps}  {status}")
            self._quiet = 0


def _change(pair: tuple[Attempt, Attempt]) -> float:
    change = abs(pair[1].reward - pair[0].reward)
    return change if math.isfinite(change) else -1
