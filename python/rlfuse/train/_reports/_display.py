"""What a run prints, and its attempts and scores in words."""

import math
import re
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlfuse.train._job import BY_SOURCE, AttemptSummary, Step, Summary

_RECENT_STEPS = 10
_STEPS_WITHOUT_SIGNAL = 3
_LINES = 100  # without a terminal, quick steps get about this many lines in all
_QUIET_SECONDS = 5  # and slower ones a line this often
_CHARACTERS = 2000
_NOTE_KINDS = 50
_NOTES_OF_A_KIND = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Output:
    """A stream whose failure, as when its terminal is closed, doesn't stop the run or its save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


class Display:
    """A progress bar on a terminal, and lines anywhere else."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = Console(
            file=cast(TextIO, _Output(sys.stdout)),
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        )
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
        self._has_learned |= "distill/divergence" in step.update.metrics
        if step.number == min(_STEPS_WITHOUT_SIGNAL, self._steps) and not self._has_learned:
            note = (
                "so far all answers to a prompt have had the same reward, which leaves "
                "nothing to learn from. The tasks may be too hard or too easy for this model."
            )
            self.note([note])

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
        if (divergence := step.update.metrics.get("distill/divergence")) is not None:
            status = f"divergence {divergence:.3f}  {status}"
        self._progress.update(self._bar, completed=step.number, description=status)
        is_due = (self._steps - step.number) % max(self._steps // _LINES, 1) == 0
        if self._progress.disable and (is_due or self._quiet >= _QUIET_SECONDS):
            self.say(f"step {step.number}/{self._steps}  {status}")
            self._quiet = 0


def _change(pair: tuple[AttemptSummary, AttemptSummary]) -> float:
    change = abs(pair[1].reward - pair[0].reward)
    return change if math.isfinite(change) else -1


def printable(text: str) -> str:
    """Spell out what a terminal would obey, and what UTF-8 can't hold."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    """Keep both ends, as an answer's result comes last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"


def is_language(summary: Summary) -> bool:
    return "answer/tokens" in summary.metrics


def has_text(attempt: AttemptSummary) -> bool:
    return bool(attempt.prompt or attempt.answer or attempt.transcript)


def outcome(attempt: AttemptSummary) -> str:
    reward = f"reward {attempt.reward:g}" if math.isfinite(attempt.reward) else "no reward"
    return f"{reward}, cut off" if attempt.truncated else reward


def score(summary: Summary) -> str:
    attempts, mean = summary.attempts, summary.reward
    rewards = [attempt.reward for attempt in attempts if math.isfinite(attempt.reward)]
    language = is_language(summary)
    name, form = (
        ("accuracy", ".1%") if language and set(rewards) <= {0, 1} else ("mean reward", ".3f")
    )
    text = f"{name} {mean:{form}}" if math.isfinite(mean) else "no reward"
    if attempts:
        tasks = len({attempt.group for attempt in attempts}) if language else len(attempts)
        text += f" on {tasks} validation {'tasks' if language else 'episodes'}"
        if tasks < len(attempts):
            text += f" x {len(attempts) / tasks:g} attempts"
    remarks = []
    if truncated := summary.metrics.get("answer/truncated"):
        remarks.append(f"{truncated:.0%} of answers hit the length limit")
    if missing := len(attempts) - len(rewards):
        remarks.append(f"{missing} without a reward")
    if remarks:
        text += f" ({'; '.join(remarks)})"
    sources = [
        f"{key.removeprefix(BY_SOURCE)} {value:{form}}"
        for key, value in summary.metrics.items()
        if key.startswith(BY_SOURCE)
    ]
    return f"{text}\n  by source: {', '.join(sources)}" if sources else text
