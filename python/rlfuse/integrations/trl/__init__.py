"""Our head under TRL's trainers, TRL's `GRPOTrainer` on our kernels, and an `ADPOTrainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlfuse.integrations.trl._host import check_trainer, check_trl

check_trl()

from rlfuse.integrations.trl._patch import patch, unpatch

if TYPE_CHECKING:
    from rlfuse.integrations.trl._adpo import ADPOConfig, ADPOTrainer
    from rlfuse.integrations.trl._grpo import GRPOTrainer

__all__ = ["ADPOConfig", "ADPOTrainer", "GRPOTrainer", "patch", "unpatch"]


def __getattr__(name: str) -> Any:
    """The trainers load on demand, so that a change in TRL's `GRPOTrainer` doesn't stop `patch`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_trainer()
    return getattr(import_module("._grpo" if name == "GRPOTrainer" else "._adpo", __name__), name)
