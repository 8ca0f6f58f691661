"""Turn one row, in whichever layout it has, into a `Task`."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from rlfuse.data._task import Task

GSM8K = "openai/gsm8k"  # verl's name for it, which users' reward functions test for

_PROMPT_KEYS = ("prompt", "messages", "question", "problem")
_ANSWER_KEYS = ("answer", "ground_truth", "reward_model.ground_truth", "result")
_GSM8K_ENDING = re.compile(r"(?:^|\s)####\s*([-+]?[\d,]*\.?\d+)\s*\Z")


def task_from_row(
    row: Any, *, origin: str, source: str, prompt_key: str | None, answer_key: str | None
) -> Task:
    try:
        if not isinstance(row, Mapping):
            raise ValueError(f"expected an object with a prompt, got {type(row).__name__}")
        prompt_keys = (prompt_key,) if prompt_key else _PROMPT_KEYS
        prompt_column, prompt = _find(row, prompt_keys)
        if prompt_column is None:
            raise _no_column(row, "prompt", prompt_keys)
        answer_column, value = _find(row, (answer_key,) if answer_key else _ANSWER_KEYS)
        if answer_key and answer_column is None:
            raise _no_column(row, "answer", (answer_key,))
        messages, answer = _messages(prompt), _answer_text(value)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None

    if ending := _GSM8K_ENDING.search(answer):
        answer, source = ending[1].replace(",", ""), GSM8K
    extra = {key: x for key, x in row.items() if key not in (prompt_column, answer_column)}
    if isinstance(extra.get("data_source"), str):
        source = extra.pop("data_source")
    if isinstance(extra.get("extra_info"), Mapping):
        extra.update(extra.pop("extra_info"))
    return Task(prompt=messages, answer=answer, source=source, extra=extra, origin=origin)


def _find(row: Mapping[str, Any], keys: Sequence[str]) -> tuple[str | None, Any]:
    """Return the first of `keys` with a value. Case is ignored, and `a.b` looks inside `a`."""
    columns = {str(column).strip().lower(): column for column in row}
    for key in keys:
        column = key if key in row else columns.get(key.lower())
        if column is not None and row[column] is not None:
            return column, row[column]
        outer, _, inner = key.partition(".")
        if inner and isinstance(row.get(outer), Mapping):
            column, value = _find(row[outer], (inner,))
            if column is not None:
                return key, value
    return None, None


def _no_column(row: Mapping[str, Any], what: str, keys: Sequence[str]) -> ValueError:
    filled = [key for key, value in row.items() if value is not None]
    return ValueError(
        f"no {what} under {' or '.join(map(repr, keys))}; the row has {filled}. "
        f"Name the column with data.{what}_key"
    )


def _messages(prompt: Any) -> tuple[Mapping[str, Any], ...]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple):
        raise ValueError(f"the prompt must be text or a list of messages, got {prompt!r:.60}")
    for number, message in enumerate(prompt, start=1):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(
                f"message {number} must have text under 'role' and 'content', got {message!r:.80}"
            )
    if not any(message["content"].strip() for message in prompt):
        raise ValueError("the prompt is empty")
    if prompt[-1]["role"] == "assistant":
        raise ValueError(
            "the prompt ends with an assistant message, which the model would see as already "
            "said; move it to an 'answer' column"
        )
    # Parquet fills the keys that only some messages have with nulls.
    return tuple({key: x for key, x in message.items() if x is not None} for message in prompt)


def _answer_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # one fraction or gap makes a whole column of integers float
    if isinstance(value, str | int | float | Decimal):
        return str(value).strip()
    raise ValueError(f"the answer must be text or a number, got {value!r:.60}")
