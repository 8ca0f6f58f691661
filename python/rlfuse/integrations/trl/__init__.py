"""TRL's `GRPOTrainer` on our kernels, and an `ADPOTrainer` beside it."""

from rlfuse.integrations.trl._host import check_trl

check_trl()

from rlfuse.integrations.trl._adpo import ADPOConfig, ADPOTrainer
from rlfuse.integrations.trl._grpo import GRPOTrainer

__all__ = ["ADPOConfig", "ADPOTrainer", "GRPOTrainer"]
