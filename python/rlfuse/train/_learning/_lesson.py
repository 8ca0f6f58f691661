"""What is known of a batch under the weights that the step began with, and what it reports."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlfuse.train._learning._batches import Batch
from rlfuse.train._learning._policy import Policy
from rlfuse.train._learning._terms import Scores


class StartScores:
    """Each trajectory is scored at most once, and only if something asks or passes by."""

    def __init__(self, policy: Policy, batch: Batch) -> None:
        self._policy = policy
        self.logprobs, self.entropy = torch.zeros(2, len(batch.tokens))
        self.known = torch.zeros_like(batch.live)

    def of(self, part: Batch) -> Tensor:
        """Return log-probs that cover `part`. Only for use before the first optimizer step."""
        missing = part.having(~self.known)
        if missing.rows:
            self.record(missing, self._policy.score(missing))
        return self.logprobs

    def record(self, part: Batch, scores: Scores) -> None:
        new = part.live & ~self.known
        self.logprobs[new], self.entropy[new] = scores.logprobs[new], scores.entropy[new]
        self.known |= new


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """One training step."""

    number: int  # from 1
    batch: Batch  # its rewards include any KL penalty
    parts: list[Batch]  # one for each optimizer step
    start: StartScores
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def count_skips(self, whose: str, norms: list[float]) -> None:
        skipped = sum(not math.isfinite(norm) for norm in norms)
        self.metrics["skipped_updates"] = self.metrics.get("skipped_updates", 0) + skipped
        if skipped:
            self.notes.append(
                f"step {self.number}: the {whose}'s gradient wasn't finite, so {skipped} of its "
                f"{len(norms)} updates were skipped; if this goes on, try a lower learning rate"
            )
