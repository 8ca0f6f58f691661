"""The `data` keys."""

from dataclasses import dataclass

from rlfuse._keys import GIVEN, at_least, key
from rlfuse.data._arithmetic import ARITHMETIC


@dataclass
class DataConfig:
    train: str = key(ARITHMETIC, "a JSONL or Parquet file, or the built-in 64 sums", GIVEN)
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
