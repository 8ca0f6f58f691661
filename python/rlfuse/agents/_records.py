"""What the store keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlfuse.agents._checks import choice, seconds, whole
from rlfuse.agents._resources import Resources

WAITING = ("queuing", "requeuing")
ACTIVE = ("preparing", "running")
FINISHED = ("succeeded", "failed", "cancelled")
FAILURES = ("failed", "timeout", "unresponsive")  # of an attempt

CHAT_SPAN = "rlfuse.chat"
REWARD_SPAN = "rlfuse.reward"


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    """How long an attempt may take, and which failures get another."""

    timeout_seconds: float = 600.0
    unresponsive_seconds: float | None = None  # the longest gap between heartbeats
    max_attempts: int = 1
    retry_condition: Sequence[str] = FAILURES

    def __post_init__(self) -> None:
        seconds("timeout_seconds", self.timeout_seconds)
        if self.unresponsive_seconds is not None:
            seconds("unresponsive_seconds", self.unresponsive_seconds)
        whole("max_attempts", self.max_attempts)
        given = self.retry_condition
        statuses = [given] if isinstance(given, str) else given
        checked = tuple(choice("retry_condition", status, FAILURES) for status in statuses)
        object.__setattr__(self, "retry_condition", checked)


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One run of the agent on a rollout's task. Times are seconds since the epoch."""

    attempt_id: str
    rollout_id: str
    sequence_id: int  # from 1
    status: str  # preparing, running, succeeded, failed, timeout or unresponsive
    error: str | None
    start_time: float
    last_heartbeat_time: float
    end_time: float | None


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A task in the queue, and how far it has come."""

    rollout_id: str
    input: Any
    mode: str | None
    status: str  # queuing, preparing, running, succeeded, failed, requeuing or cancelled
    resources_id: str | None
    resources_version: int | None
    config: RolloutConfig
    metadata: Mapping[str, Any]
    start_time: float
    end_time: float | None
    attempt: Attempt | None  # the newest


@dataclass(frozen=True, kw_only=True)
class Span:
    """Something that happened in an attempt: a model call, a reward, an OpenTelemetry span."""

    rollout_id: str
    attempt_id: str
    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    sequence_id: int | None = None  # issued by the store
    start_time: float | None = None
    end_time: float | None = None
    trace_id: str | None = None
    span_id: str | None = None
    parent_id: str | None = None
    error: str | None = None
    events: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, kw_only=True)
class ResourcesUpdate:
    """One version of a set of resources. It never changes."""

    resources_id: str
    version: int
    resources: Resources


def reward_span(rollout_id: str, attempt_id: str, reward: float) -> Span:
    return Span(
        rollout_id=rollout_id,
        attempt_id=attempt_id,
        name=REWARD_SPAN,
        attributes={"reward": reward},
    )
