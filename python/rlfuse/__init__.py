"""Fused losses for reinforcement learning on language models."""

from rlfuse import ops
from rlfuse.backends import active_backend, use_backend
from rlfuse.ops import *  # noqa: F403

__all__ = ["active_backend", "use_backend"]
__all__ += ops.__all__
