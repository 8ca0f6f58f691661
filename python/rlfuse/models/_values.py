"""A critic: a causal model's body under a head with one output."""

from typing import Any

import torch
from torch import Tensor, nn

from rlfuse.models._attention import model_arguments
from rlfuse.models._layers import output_layer
from rlfuse.models._scoring import lay_out
from rlfuse.models._tree import Groups


class ValueModel(nn.Module):
    """Takes over `lm`'s body. Every value starts at 0."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        width = output_layer(lm).in_features
        self.body = lm.base_model
        self.weight = nn.Parameter(torch.zeros(width, device=lm.device))
        self.bias = nn.Parameter(torch.zeros(1, device=lm.device))
        self.eval()

    def forward(self, input_ids: Tensor, loss_mask: Tensor, groups: Groups) -> Tensor:
        """Return the value of the state in which each token was chosen, `[B, T]`."""
        batch = lay_out(self, input_ids, None, loss_mask, groups)
        with model_arguments(self.body, batch) as arguments:
            hidden = self.body(**arguments)[0]
        # Not a matmul, which autocast would round to bf16.
        values = (hidden.float() * self.weight.float()).sum(-1, keepdim=True) + self.bias.float()
        return torch.where(batch.live, batch.hidden_before_each_token(values).whole()[..., 0], 0)
