"""The `rollout` keys."""

from dataclasses import dataclass

from rlfuse._keys import POSITIVE, Range, at_least, key, one_of


@dataclass
class RolloutConfig:
    max_new_tokens: int | None = key(
        None, "the length limit of an answer", at_least(1), shown="12 for `arithmetic`, else 256"
    )
    truncated: str = key(
        "score",
        "an answer that hits the limit is scored as it stands (`score`), gets a reward of 0 "
        "(`zero`) or is left out of the update (`drop`)",
        one_of("score", "zero", "drop"),
    )
    temperature: float = key(1.0, "for sampling, and in the loss", POSITIVE)
    top_p: float = key(
        1.0, "for sampling only", Range(lambda p: 0 < p <= 1, "above 0 and at most 1")
    )
    stop: list[str] = key(
        [],
        "a text or a list of texts that end an answer, and stay in it",
        Range(
            lambda texts: all(text and isinstance(text, str) for text in texts),
            "a list of texts, none empty",
        ),
    )
    workers: int = key(1, "sampling processes, each with a copy of the model", at_least(1))
    batch_size: int = key(
        64, "answers that a worker samples at once; at least one group", at_least(1)
    )
