"""Group ids in any of their forms, brought to the sorted form that the backends take."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlfuse.backends._interface import Groups
from rlfuse.ops import _checks

GroupIds = Tensor | Sequence[Hashable] | np.ndarray | int


def find_groups(groups: GroupIds, rewards: Tensor) -> Groups:
    """With no sync the number of groups is unknown, so a tensor of ids gives B, some empty."""
    rows, device = rewards.shape[0], rewards.device
    if isinstance(groups, (int, numbers.Integral)) and not isinstance(groups, bool):
        size = int(_checks.number("groups", groups, least=1))
        offsets = torch.arange(0, rows + size, size, device=device).clamp(max=rows)
        return Groups(torch.arange(rows, device=device), offsets)
    if not isinstance(groups, Tensor):
        groups = torch.tensor(_number(groups), dtype=torch.int64)
    if groups.is_cpu:
        groups = groups.to(device, non_blocking=True)
    ids = _checks.shaped("groups", _checks.integers("groups", groups, rewards), (rows,))
    ids, order = ids.long().sort(stable=True)
    index = (ids.diff(prepend=ids[:1]) != 0).cumsum(0)
    return Groups(order, torch.searchsorted(index, torch.arange(rows + 1, device=device)))


def _number(ids: Any) -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if isinstance(ids, (str, bytes)) or not isinstance(ids, Sequence):
        raise TypeError(
            "groups must be an integer tensor, a list or array of ids, or an int, "
            f"got {type(ids).__name__}"
        )
    try:
        distinct: Iterable[Any] = dict.fromkeys(ids)
    except TypeError:
        distinct = ids
    seen: dict[Hashable, int] = {}
    for id_ in distinct:
        # Tensors hash by identity and NaN differs from itself: each would be a group of one.
        if isinstance(id_, Tensor) or not isinstance(id_, Hashable) or id_ != id_:
            raise TypeError(f"groups must hold hashable ids that equal themselves, got {id_!r}")
        seen[id_] = len(seen)
    return [seen[id_] for id_ in ids]
