"""Train agents that are written with any framework, and optimise their prompts."""

from importlib.util import find_spec

_NEEDED = ("fastapi", "httpx", "jinja2", "opentelemetry", "psutil", "ray", "uvicorn")
if _missing := [name for name in _NEEDED if find_spec(name) is None]:
    raise ImportError(f"agents need {', '.join(_missing)}: install rlfuse[agents]")

from rlfuse.agents._adapters import Conversations, MessagesAdapter, TrajectoryAdapter
from rlfuse.agents._agent import Command, emit_reward, reward
from rlfuse.agents._algorithms._apo import APO, Candidate, VersionedPromptTemplate
from rlfuse.agents._algorithms._base import Algorithm, Baseline, algo
from rlfuse.agents._algorithms._rl import RL
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._records import (
    LLM,
    Attempt,
    PromptTemplate,
    ResourcesUpdate,
    Rollout,
    RolloutConfig,
    Span,
)
from rlfuse.agents._store import Store
from rlfuse.agents._trainer import Trainer
from rlfuse.rollout import Segment, Trajectory

__all__ = [
    "APO",
    "LLM",
    "RL",
    "Algorithm",
    "Attempt",
    "Baseline",
    "Candidate",
    "Command",
    "Conversations",
    "MessagesAdapter",
    "PromptTemplate",
    "Proxy",
    "ResourcesUpdate",
    "Rollout",
    "RolloutConfig",
    "Segment",
    "Span",
    "Store",
    "Trainer",
    "Trajectory",
    "TrajectoryAdapter",
    "VersionedPromptTemplate",
    "algo",
    "emit_reward",
    "reward",
]
