"""What to implement to train in an environment of your own: `env.name=file.py:Class`."""

from rlfuse.rollout.environments._interface import Environment, Outcome

__all__ = ["Environment", "Outcome"]
