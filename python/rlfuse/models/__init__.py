"""Log-probs and policy losses straight from a transformers causal model, with no full logits."""

from rlfuse.models._anchor import EMA_ALPHA, KL_THRESHOLD, Anchor, Snapshot, check_anchor
from rlfuse.models._attention import model_arguments
from rlfuse.models._decoding import TreeDecoder
from rlfuse.models._head import OutputHead, Result
from rlfuse.models._layers import causal_lm, checkpoint_layers, layers, output_layer
from rlfuse.models._scoring import (
    completion_mask,
    lay_out,
    policy_loss,
    run_head,
    run_indexed,
    score,
)
from rlfuse.models._sharing import sharing_obstacle
from rlfuse.models._tree import computed_tokens, trie_order
from rlfuse.models._values import ValueModel

__all__ = ["completion_mask", "policy_loss", "score"]
