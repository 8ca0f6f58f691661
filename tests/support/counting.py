"""Counting the work that a call hands to torch."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_SYNCING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount"}


class Work(TorchDispatchMode):
    """Records multiply-adds, ops that would launch or sync on a GPU, and new allocations."""

    def __init__(self):
        super().__init__()
        self.multiply_adds = 0
        self.syncs = 0
        self.launches = []
        self.allocations = []

    def __enter__(self):
        tolist = torch.Tensor.tolist

        def counted(tensor):
            self.syncs += 1
            # Under `torch.device(...)` the call would come back here, and on a GPU it copies.
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                return tolist(tensor)

        self._patch = patch.object(torch.Tensor, "tolist", counted)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            a, b = args[:2] if name == "mm" else args[1:3]
            self.multiply_adds += a.shape[0] * a.shape[1] * b.shape[1]
        by_mask = name.startswith("index") and any(
            x.dtype == torch.bool for x in _tensors(args[1:2])
        )
        self.syncs += name in _SYNCING or by_mask
        if not (func.is_view or "empty" in name or name in ("set_", "lift_fresh")):
            self.launches.append(name)
        known = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
        for storage in (x.untyped_storage() for x in _tensors(out)):
            if storage.data_ptr() not in known and name != "set_":
                self.allocations.append(storage.nbytes())
        return out


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
