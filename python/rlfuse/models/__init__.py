"""Log-probs and policy losses straight from a transformers causal model, with no full logits."""

from rlfuse.models._anchor import EMA_ALPHA, KL_THRESHOLD, Anchor, Snapshot, check_anchor
from rlfuse.models._completion import completion_mask
from rlfuse.models._head import OutputHead, Result
from rlfuse.models._layers import checkpoint_layers, layers
from rlfuse.models._scoring import policy_loss, run_head, score
from rlfuse.models._sharing import sharing_obstacle
from rlfuse.models._values import ValueModel
from rlfuse.models._wrappers import causal_lm, output_layer

__all__ = ["completion_mask", "policy_loss", "score"]
