"""The `data` keys."""

import re
from dataclasses import dataclass
from typing import Any

from rlfuse.config._keys import GIVEN, Range, at_least, key

ARITHMETIC = "arithmetic"
# Any other braces are text, so `\boxed{}` and JSON need no escaping.
PLACEHOLDER = re.compile(r"\{(?:prompt|extra\.([^{}]+))\}")

# These change what `apply_chat_template` returns, or cut the prompt.
_TRAINERS_OWN = frozenset(
    {
        "add_generation_prompt",
        "continue_final_message",
        "conversation",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)


@dataclass
class DataSection:
    train: str = key(
        ARITHMETIC,
        "a JSONL, JSON, CSV, TSV or Parquet file, a hub name, a data set's folder, or the "
        "built-in 64 sums; commas join several",
        GIVEN,
    )
    val: str | None = key(
        None,
        "the same kinds; the held-out tasks don't depend on the seed",
        GIVEN,
        shown="held out of `data.train`",
    )
    val_size: int | None = key(
        None,
        "validation tasks",
        at_least(1),
        shown="all of `data.val`, or a quarter of `data.train` up to 32",
    )
    prompt_key: str | None = key(
        None, "the prompt's column; `a.b` looks inside `a`", shown="found by name"
    )
    answer_key: str | None = key(None, "the right answer's column", shown="found by name")
    decimal_mark: str | None = key(
        None,
        "how the answers in a CSV or TSV file write numbers: `point` (1,234.5) or `comma` "
        "(1.234,5)",
        Range(("point", "comma").__contains__, "point or comma"),
        shown="`point`; an error where the file suggests `comma`",
    )
    hub_config: str | None = key(
        None, "the config (subset) of a hub name or folder", GIVEN, shown="its default"
    )
    train_split: str | None = key(
        None, "the split of a hub name or folder to train on", GIVEN, shown="`train`"
    )
    val_split: str | None = key(
        None,
        "the split to validate on: of `data.val`, or without one, of `data.train`",
        GIVEN,
        shown="`validation` or `test` of `data.val`",
    )
    system_prompt: str | None = key(
        None, "a system message for every prompt, ahead of the row's own", GIVEN, shown="none"
    )
    prompt_template: str | None = key(
        None,
        "replaces the last user message: `{prompt}` is its text, `{extra.NAME}` another column",
        Range(
            lambda text: bool(PLACEHOLDER.search(text)),
            "a text with {prompt} or {extra.NAME} in it",
        ),
        shown="none",
    )
    chat_template_kwargs: dict[str, Any] = key(
        {}, "for the model's chat template: `data.chat_template_kwargs.enable_thinking=false`"
    )
    max_prompt_length: int | None = key(
        None,
        "tasks with more prompt tokens are left out, and counted",
        at_least(1),
        shown="the model's positions less `rollout.max_new_tokens`",
    )

    def resolve(self) -> None:
        if taken := sorted(_TRAINERS_OWN.intersection(self.chat_template_kwargs)):
            raise ValueError(f"chat_template_kwargs can't set {taken[0]}, which the trainer sets")
