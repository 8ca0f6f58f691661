"""PPO, SAC and TD3 for control: under `rlfuse train env.id=...`, or in a loop of your own."""

from importlib.util import find_spec

if find_spec("gymnasium") is None:
    raise ImportError("control needs gymnasium: install rlfuse[control]")

from rlfuse.control._enhanced import (
    EnhancedTrainer,
    RLAlgorithm,
    create_enhanced_grpo_trainer,
    create_enhanced_ppo_trainer,
    create_optimized_rl_trainer,
)
from rlfuse.control._job import control_job
from rlfuse.control._networks import Policy, load_policy
from rlfuse.control._trainer import (
    Trainer,
    create_grpo_trainer,
    create_ppo_trainer,
    create_sac_trainer,
    create_td3_trainer,
)

__all__ = [
    "EnhancedTrainer",
    "Policy",
    "RLAlgorithm",
    "Trainer",
    "create_enhanced_grpo_trainer",
    "create_enhanced_ppo_trainer",
    "create_grpo_trainer",
    "create_optimized_rl_trainer",
    "create_ppo_trainer",
    "create_sac_trainer",
    "create_td3_trainer",
    "load_policy",
]
