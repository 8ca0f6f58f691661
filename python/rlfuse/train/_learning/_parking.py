"""Free tensors' device memory for a while, and leave every reference to them as it is."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Parking:
    """It moves storages, not tensors, so FSDP2's and the optimizer's views need no repair.

    A parked tensor must not be read.
    """

    def __init__(self) -> None:
        self._parked: list[tuple[UntypedStorage, UntypedStorage]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
        """Does nothing until those parked before are restored."""
        if self._parked:
            return
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if size := storage.nbytes():  # 0 if another view of it is parked already
                kept = torch.empty(size, dtype=torch.uint8).untyped_storage()
                kept.copy_(storage)
                self._parked.append((storage, kept))
                storage.resize_(0)

    def restore(self) -> None:
        while self._parked:
            storage, kept = self._parked[-1]
            storage.resize_(kept.nbytes())
            storage.copy_(kept)
            self._parked.pop()
