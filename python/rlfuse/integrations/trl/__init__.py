"""TRL's `GRPOTrainer` on our kernels, and an `ADPOTrainer` beside it."""

from rlfuse.integrations.trl._host import check_trl

check_trl()

from rlfuse.integrations.trl._adpo import ADPOTrainer  # noqa: E402
from rlfuse.integrations.trl._adpo_config import ADPOConfig  # noqa: E402
from rlfuse.integrations.trl._grpo import GRPOTrainer  # noqa: E402

__all__ = ["ADPOConfig", "ADPOTrainer", "GRPOTrainer"]
