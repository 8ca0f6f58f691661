"""Log-probs and policy losses straight from a transformers causal model, with no full logits."""

from rlfuse.models._completion import completion_mask
from rlfuse.models._scoring import policy_loss, score

__all__ = ["completion_mask", "policy_loss", "score"]
