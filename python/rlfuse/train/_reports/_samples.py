"""Write a few attempts of each step, for people to read."""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlfuse.train._records import Attempt, Step, Summary
from rlfuse.train._reports._text import has_text, is_language, outcome, printable, shortened

FORMAT_VERSION = 1
MAX_CHARACTERS = 20_000  # of one prompt, answer, message or error


class SampleWriter:
    """A file for each step, so that going back to a checkpoint only removes files."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder = folder
        self._count = count

    def begin(self, baseline: Summary, done: int) -> None:
        for path in self._folder.glob("*.txt"):
            match = re.fullmatch(r"(?:train|val)-(\d+)", path.stem)
            if match and int(match[1]) > done:
                path.unlink()
        if not done:
            self._write("val", 0, baseline.attempts)

    def step(self, step: Step) -> None:
        # A Gymnasium run has thousands of steps, with nothing to read in them.
        attempts = step.rollouts.attempts
        if is_language(step.rollouts) or any(attempt.error for attempt in attempts):
            self._write("train", step.number, attempts)
        if step.validation:
            self._write("val", step.number, step.validation.attempts)

    def _write(self, split: str, step: int, attempts: Sequence[Attempt]) -> None:
        chosen = [attempts[index] for index in _choose(attempts)[: self._count]]
        if not chosen:
            return
        title = (
            f"rlfuse samples, format {FORMAT_VERSION}: {split}, step {step}, "
            f"{len(chosen)} of {len(attempts)} attempts"
        )
        text = "\n\n".join([title, *("\n".join(_describe(attempt)) for attempt in chosen)])
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{split}-{step:06}.txt"
        path.write_text(printable(text) + "\n", encoding="utf-8")


def _choose(attempts: Sequence[Attempt]) -> list[int]:
    """Order by interest: the first failure, then each task's best and worst, then the rest."""
    groups = defaultdict(list)
    for index, attempt in enumerate(attempts):
        groups[attempt.group].append(index)
    rewards = [one.reward if math.isfinite(one.reward) else -math.inf for one in attempts]
    failed = [index for index, attempt in enumerate(attempts) if attempt.error][:1]
    ends = [end(group, key=rewards.__getitem__) for group in groups.values() for end in (max, min)]
    return list(dict.fromkeys([*failed, *ends, *range(len(attempts))]))


def _describe(attempt: Attempt) -> Iterator[str]:
    yield f"=== {attempt.origin or f'task {attempt.group + 1}'}: {outcome(attempt)}"
    parts = [_message(message) for message in attempt.transcript]
    if not parts and has_text(attempt):
        parts = [("prompt", attempt.prompt), ("answer", attempt.answer)]
    if attempt.error:
        parts.append(("error", attempt.error))
    for label, text in parts:
        yield f"{label}:"
        # Indented, so that no answer can pass for a heading.
        yield textwrap.indent(shortened(text, MAX_CHARACTERS), "    ")


def _message(message: Mapping[str, Any]) -> tuple[str, str]:
    """Beside its content a message may have tool calls, a tool's name and the like."""
    lines = [_as_text(message["content"])] if message.get("content") else []
    lines += [
        f"[{name}] {_as_text(value)}"
        for name, value in message.items()
        if name not in ("role", "content") and value not in (None, "", [], ())
    ]
    return str(message.get("role", "message")), "\n".join(lines)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
