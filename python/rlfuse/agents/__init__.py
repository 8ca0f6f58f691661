"""Train agents that are written with any framework, and optimise their prompts."""

from importlib.util import find_spec

_NEEDED = ("fastapi", "httpx", "jinja2", "opentelemetry", "psutil", "ray", "uvicorn")
if _missing := [name for name in _NEEDED if find_spec(name) is None]:
    raise ImportError(f"agents need {', '.join(_missing)}: install rlfuse[agents]")

from rlfuse.agents._adapters import MessagesAdapter, TrajectoryAdapter
from rlfuse.agents._algorithm import Algorithm, algo
from rlfuse.agents._apo import APO
from rlfuse.agents._baseline import Baseline
from rlfuse.agents._command import Command
from rlfuse.agents._emit import emit_reward, reward
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._records import Rollout, RolloutConfig, Span
from rlfuse.agents._resources import LLM, PromptTemplate
from rlfuse.agents._rl import RL
from rlfuse.agents._store import Store
from rlfuse.agents._trainer import Trainer

__all__ = [
    "APO",
    "LLM",
    "RL",
    "Algorithm",
    "Baseline",
    "Command",
    "MessagesAdapter",
    "PromptTemplate",
    "Proxy",
    "Rollout",
    "RolloutConfig",
    "Span",
    "Store",
    "Trainer",
    "TrajectoryAdapter",
    "algo",
    "emit_reward",
    "reward",
]
