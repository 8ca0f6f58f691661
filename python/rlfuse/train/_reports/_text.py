"""Attempts and scores in words."""

import math
import re

from rlfuse.train._records import Attempt, Summary

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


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


def has_text(attempt: Attempt) -> bool:
    return bool(attempt.prompt or attempt.answer or attempt.transcript)


def outcome(attempt: Attempt) -> str:
    reward = f"reward {attempt.reward:g}" if math.isfinite(attempt.reward) else "no reward"
    return f"{reward}, cut off" if attempt.truncated else reward


def score(summary: Summary) -> str:
    attempts, mean = summary.attempts, summary.reward
    rewards = [attempt.reward for attempt in attempts if math.isfinite(attempt.reward)]
    language = is_language(summary)
    if not math.isfinite(mean):
        text = "no reward"
    elif language and set(rewards) <= {0, 1}:
        text = f"accuracy {mean:.1%}"
    else:
        text = f"mean reward {mean:.3f}"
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
    return f"{text} ({'; '.join(remarks)})" if remarks else text
