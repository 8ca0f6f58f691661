"""The `train` keys of a language model."""

from dataclasses import dataclass

from rlfuse.config._keys import FRACTION, POSITIVE, Range, at_least, key, one_of
from rlfuse.config._loop import LoopSection


@dataclass
class TrainSection(LoopSection):
    prompts_per_step: int = key(4, "groups of answers in a step", at_least(1))
    learners: int = key(
        1, "processes that share the model and the batch under FSDP2", at_least(1), free=True
    )
    max_staleness: int = key(
        0,
        "above 0, workers sample during updates, with weights at most this many steps old",
        at_least(0),
    )
    lr: float = key(1e-5, "AdamW's learning rate", POSITIVE)
    weight_decay: float = key(0.0, "AdamW's, on every trained parameter", at_least(0))
    warmup_steps: int = key(0, "steps over which the learning rate rises to `lr`", at_least(0))
    schedule: str = key(
        "constant",
        "after warm-up, `linear` and `cosine` take the learning rate towards 0 at `steps`",
        one_of("constant", "linear", "cosine"),
    )
    max_grad_norm: float = key(
        1.0,
        "`inf` turns clipping off",
        Range(lambda norm: norm > 0, "above 0 (inf turns clipping off)"),
    )
    sample_below: float | None = key(
        2**-12,
        "the head's gradient takes an unbiased [sample](sparse.md) of the tokens less likely than "
        "this; with 0 or `null` it is exact. A run that resumes keeps its own",
        FRACTION,
    )
    micro_batch_tokens: int = key(
        2048,
        "padded tokens per backward pass; changes memory, and of the update only what "
        "`sample_below` draws",
        at_least(1),
        free=True,
    )
    micro_batch_rows: int | None = key(
        None,
        "also limits the sequences per backward pass",
        at_least(1),
        shown="no limit",
        free=True,
    )

    def resolve(self) -> None:
        self.sample_below = self.sample_below or None
