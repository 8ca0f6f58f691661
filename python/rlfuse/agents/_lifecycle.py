"""How rollouts and attempts change state. Each function runs inside the caller's transaction."""

import time
import uuid
from dataclasses import replace
from sqlite3 import Connection

from rlfuse.agents._records import ACTIVE, FINISHED, Attempt, Rollout, RolloutConfig
from rlfuse.agents._schema import attempt_from, rollout_from

# An agent isn't to blame when its worker is lost, but one that keeps taking it down must end.
_SPARE_ATTEMPTS = 2


def new_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def load(db: Connection, rollout_id: str) -> Rollout:
    row = db.execute(
        "SELECT rollouts.*, resources_id FROM rollouts"
        " LEFT JOIN resources ON version = resources_version WHERE rollout_id = ?",
        (rollout_id,),
    ).fetchone()
    if row is None:
        raise ValueError(f"the store has no rollout {rollout_id!r}")
    newest = db.execute(
        "SELECT * FROM attempts WHERE rollout_id = ? AND sequence_id = ?",
        (rollout_id, row["attempts"]),
    ).fetchone()
    return rollout_from(row, newest and attempt_from(newest))


def load_attempts(db: Connection, rollout_id: str) -> list[Attempt]:
    rows = db.execute(
        "SELECT * FROM attempts WHERE rollout_id = ? ORDER BY sequence_id", (rollout_id,)
    )
    return [attempt_from(row) for row in rows]


def load_if_active(db: Connection, rollout_id: str, attempt_id: str) -> Rollout | None:
    """Return the rollout if this attempt may still change it."""
    rollout = load(db, rollout_id)
    if rollout.attempt is not None and rollout.attempt.attempt_id == attempt_id:
        return rollout if rollout.attempt.status in ACTIVE else None
    if all(attempt.attempt_id != attempt_id for attempt in load_attempts(db, rollout_id)):
        raise ValueError(f"the rollout {rollout_id} has no attempt {attempt_id!r}")
    return None


def start_next(db: Connection) -> Rollout | None:
    """Give the oldest waiting rollout an attempt. Retries go first."""
    for status in ("requeuing", "queuing"):
        row = db.execute(
            "SELECT rollout_id FROM rollouts WHERE status = ? ORDER BY position LIMIT 1", (status,)
        ).fetchone()
        if row is not None:
            return _start(db, load(db, row[0]))
    return None


def _start(db: Connection, rollout: Rollout) -> Rollout:
    now = time.time()
    attempt = Attempt(
        attempt_id=new_id("at"),
        rollout_id=rollout.rollout_id,
        sequence_id=rollout.attempt.sequence_id + 1 if rollout.attempt else 1,
        status="preparing",
        error=None,
        start_time=now,
        last_heartbeat_time=now,
        end_time=None,
    )
    return _save(db, replace(rollout, status="preparing", attempt=attempt))


def beat(db: Connection, rollout: Rollout) -> Rollout:
    assert rollout.attempt is not None
    attempt = replace(rollout.attempt, status="running", last_heartbeat_time=time.time())
    return _save(db, replace(rollout, status="running", attempt=attempt))


def finish(
    db: Connection, rollout: Rollout, status: str, error: str | None, *, blameless: bool = False
) -> Rollout:
    """End the active attempt with `status`, and requeue or end its rollout."""
    config, attempt = rollout.config, _ended(rollout, status, error)
    if blameless:
        retry = attempt.sequence_id < config.max_attempts + _SPARE_ATTEMPTS
    else:
        retry = status in config.retry_condition and attempt.sequence_id < config.max_attempts
    if retry:
        return _save(db, replace(rollout, status="requeuing", attempt=attempt))
    outcome = "succeeded" if status == "succeeded" else "failed"
    return _save(db, replace(rollout, status=outcome, end_time=attempt.end_time, attempt=attempt))


def cancel(db: Connection, rollout: Rollout) -> Rollout:
    if rollout.status in FINISHED:
        return rollout
    if rollout.status in ACTIVE:
        rollout = replace(rollout, attempt=_ended(rollout, "failed", "the rollout was cancelled"))
    return _save(db, replace(rollout, status="cancelled", end_time=time.time()))


def expire(db: Connection) -> None:
    """End the attempts that have run out of time or fallen silent."""
    due = db.execute("SELECT rollout_id, deadline FROM attempts WHERE deadline < ?", (time.time(),))
    for rollout_id, deadline in due.fetchall():
        rollout = load(db, rollout_id)
        assert rollout.attempt is not None
        limit, gap = rollout.config.timeout_seconds, rollout.config.unresponsive_seconds
        if deadline < rollout.attempt.start_time + limit:
            finish(db, rollout, "unresponsive", f"no sign of life for unresponsive_seconds={gap}")
        else:
            finish(db, rollout, "timeout", f"still running after timeout_seconds={limit}")


def _ended(rollout: Rollout, status: str, error: str | None) -> Attempt:
    assert rollout.attempt is not None
    if error is not None:  # SQLite refuses lone surrogates, which an exception's text may hold
        error = error.encode(errors="backslashreplace").decode()
    return replace(rollout.attempt, status=status, error=error, end_time=time.time())


def _deadline(attempt: Attempt, config: RolloutConfig) -> float | None:
    if attempt.status not in ACTIVE:
        return None
    limit = attempt.start_time + config.timeout_seconds
    if config.unresponsive_seconds is None:
        return limit
    return min(limit, attempt.last_heartbeat_time + config.unresponsive_seconds)


def _save(db: Connection, rollout: Rollout) -> Rollout:
    attempt = rollout.attempt
    db.execute(
        "UPDATE rollouts SET status = ?, end_time = ?, attempts = ? WHERE rollout_id = ?",
        (
            rollout.status,
            rollout.end_time,
            attempt.sequence_id if attempt else 0,
            rollout.rollout_id,
        ),
    )
    if attempt is not None:
        db.execute(
            "REPLACE INTO attempts VALUES (:rollout_id, :sequence_id, :attempt_id, :status, :error,"
            " :start_time, :last_heartbeat_time, :end_time, :deadline)",
            {**vars(attempt), "deadline": _deadline(attempt, rollout.config)},
        )
    return rollout
