"""Where a generated answer ends."""

from collections.abc import Sequence

import torch
from torch import Tensor


def completion_mask(completion_ids: Tensor, eos_token_ids: int | Sequence[int] | Tensor) -> Tensor:
    """Return a bool mask of `completion_ids` `[..., T]`, true up to and including the first EOS.

    Comparing with the pad id instead would lose the end token wherever the two ids are equal, and
    the model would never learn to stop.
    """
    if not isinstance(completion_ids, Tensor) or completion_ids.is_floating_point():
        given = getattr(completion_ids, "dtype", type(completion_ids).__name__)
        raise TypeError(f"completion_ids must be an integer tensor, got {given}")
    if eos_token_ids is None:
        raise TypeError("eos_token_ids must be a token id or a list of them, got None")
    ends = torch.isin(completion_ids, torch.as_tensor(eos_token_ids, device=completion_ids.device))
    earlier_ends = ends.cumsum(-1) - ends.long()
    return earlier_ends == 0
