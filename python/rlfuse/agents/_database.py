"""The store's file: its tables, records as rows, and how rollouts and attempts change state.

Each function that takes `db` runs inside its caller's transaction.
"""

import json
import sqlite3
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from rlfuse.agents._records import (
    ACTIVE,
    FINISHED,
    LLM,
    Attempt,
    PromptTemplate,
    Resources,
    Rollout,
    RolloutConfig,
    Span,
)

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"rlfs")

# `attempts.deadline` is set while an attempt is active, so the index holds only those.
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS resources (
    version INTEGER PRIMARY KEY, resources_id TEXT NOT NULL, body TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS resources_by_id ON resources (resources_id);
CREATE TABLE IF NOT EXISTS rollouts (
    position INTEGER PRIMARY KEY, rollout_id TEXT NOT NULL UNIQUE, input TEXT NOT NULL, mode TEXT,
    status TEXT NOT NULL, resources_version INTEGER, config TEXT NOT NULL, metadata TEXT NOT NULL,
    start_time REAL NOT NULL, end_time REAL, attempts INTEGER NOT NULL DEFAULT 0);
CREATE INDEX IF NOT EXISTS rollouts_by_status ON rollouts (status);
CREATE TABLE IF NOT EXISTS attempts (
    rollout_id TEXT NOT NULL, sequence_id INTEGER NOT NULL, attempt_id TEXT NOT NULL,
    status TEXT NOT NULL, error TEXT, start_time REAL NOT NULL, last_heartbeat_time REAL NOT NULL,
    end_time REAL, deadline REAL, PRIMARY KEY (rollout_id, sequence_id)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS attempts_by_deadline ON attempts (deadline) WHERE deadline IS NOT NULL;
CREATE TABLE IF NOT EXISTS spans (
    sequence_id INTEGER PRIMARY KEY, rollout_id TEXT NOT NULL, attempt_id TEXT NOT NULL,
    body TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS spans_by_rollout ON spans (rollout_id);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# An agent isn't to blame when its worker is lost, but one that keeps taking it down must end.
_SPARE_ATTEMPTS = 2
# The ids of attempts that a `Trainer` doesn't run begin so. They may outlast any open store.
_EXTERNAL = "at-external"


def connect(path: Path) -> Connection:
    """Open a store, or make one. Any other file is left as it is."""
    connection = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(path, 60, isolation_level=None, check_same_thread=False)
        _prepare(connection)
    except (sqlite3.Error, OSError, ValueError) as error:
        if connection is not None:
            connection.close()
        raise ValueError(f"can't open {path} as a store: {error}") from None
    connection.row_factory = sqlite3.Row
    return connection


def _prepare(connection: Connection) -> None:
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION_ID:
        raise ValueError("it is another program's database")
    if version > FORMAT_VERSION:
        raise ValueError(f"its format is {version}, newer than {FORMAT_VERSION}; upgrade rlfuse")
    # A commit is then in the kernel's hands, which outlive this process, without an fsync each.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    if not tables:
        connection.executescript(_TABLES)


def to_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, default=_plain, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} must be made of dicts, lists, text and numbers: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _attempt_from(row: sqlite3.Row) -> Attempt:
    fields = dict(row)
    del fields["deadline"]
    return Attempt(**fields)


def _rollout_from(row: sqlite3.Row, attempt: Attempt | None) -> Rollout:
    return Rollout(
        rollout_id=row["rollout_id"],
        input=json.loads(row["input"]),
        mode=row["mode"],
        status=row["status"],
        resources_id=row["resources_id"],
        resources_version=row["resources_version"],
        config=_config_from(row["config"]),
        metadata=json.loads(row["metadata"]),
        start_time=row["start_time"],
        end_time=row["end_time"],
        attempt=attempt,
    )


@lru_cache(maxsize=16)
def _config_from(text: str) -> RolloutConfig:
    return RolloutConfig(**json.loads(text))


def span_body(span: Span) -> str:
    columns = ("rollout_id", "attempt_id", "sequence_id")
    body = {name: value for name, value in vars(span).items() if name not in columns}
    return to_json(body, "a span")


def span_from(row: sqlite3.Row) -> Span:
    fields = dict(row)
    body = json.loads(fields.pop("body"))
    return Span(**fields, **{**body, "events": tuple(body["events"])})


def resources_body(resources: Resources) -> str:
    """API keys stay out of the file."""
    if not isinstance(resources, Mapping):
        raise TypeError(f"resources must be a dict by name, got {type(resources).__name__}")
    body: dict[str, dict[str, Any]] = {}
    for name, value in resources.items():
        if isinstance(value, LLM):
            body[name] = {"llm": {k: v for k, v in vars(value).items() if k != "api_key"}}
        elif isinstance(value, PromptTemplate):
            body[name] = {"prompt": vars(value)}
        else:
            body[name] = {"value": value}
    return to_json(body, "a resource that isn't an LLM or a PromptTemplate")


def resources_from(body: str, keys: Mapping[tuple[str, str | None], str | None]) -> dict[str, Any]:
    """`keys` are API keys by resource name and endpoint."""
    resources: dict[str, Any] = {}
    for name, entry in json.loads(body).items():
        if llm := entry.get("llm"):
            resources[name] = LLM(**llm, api_key=keys.get((name, llm["endpoint"])))
        elif prompt := entry.get("prompt"):
            resources[name] = PromptTemplate(**prompt)
        else:
            resources[name] = entry["value"]
    return resources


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
    return _rollout_from(row, newest and _attempt_from(newest))


def load_attempts(db: Connection, rollout_id: str) -> list[Attempt]:
    rows = db.execute(
        "SELECT * FROM attempts WHERE rollout_id = ? ORDER BY sequence_id", (rollout_id,)
    )
    return [_attempt_from(row) for row in rows]


def load_if_active(db: Connection, rollout_id: str, attempt_id: str) -> Rollout | None:
    """Return the rollout if this attempt may still change it."""
    rollout = load(db, rollout_id)
    if rollout.attempt is not None and rollout.attempt.attempt_id == attempt_id:
        return rollout if rollout.attempt.status in ACTIVE else None
    if all(attempt.attempt_id != attempt_id for attempt in load_attempts(db, rollout_id)):
        raise ValueError(f"the rollout {rollout_id} has no attempt {attempt_id!r}")
    return None


def start_next(db: Connection, *, external: bool) -> Rollout | None:
    """Give the oldest waiting rollout an attempt. Retries go first."""
    for status in ("requeuing", "queuing"):
        row = db.execute(
            "SELECT rollout_id FROM rollouts WHERE status = ? ORDER BY position LIMIT 1", (status,)
        ).fetchone()
        if row is not None:
            return _start(db, load(db, row[0]), new_id(_EXTERNAL if external else "at"))
    return None


def _start(db: Connection, rollout: Rollout, attempt_id: str) -> Rollout:
    now = time.time()
    attempt = Attempt(
        attempt_id=attempt_id,
        rollout_id=rollout.rollout_id,
        sequence_id=rollout.attempt.sequence_id + 1 if rollout.attempt else 1,
        status="preparing",
        error=None,
        start_time=now,
        last_heartbeat_time=now,
        end_time=None,
    )
    return _save(db, replace(rollout, status="preparing", attempt=attempt))


def heartbeat(db: Connection, rollout: Rollout) -> Rollout:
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


def run_by_trainers(db: Connection) -> list[str]:
    """Return the ids of the rollouts whose active attempt a `Trainer` started."""
    active = db.execute("SELECT rollout_id, attempt_id FROM attempts WHERE deadline IS NOT NULL")
    return [rollout for rollout, attempt in active if not attempt.startswith(_EXTERNAL)]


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
