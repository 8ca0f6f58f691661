"""The store's file format: its tables, and records as rows."""

import json
import sqlite3
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlfuse.agents._records import Attempt, Rollout, RolloutConfig, Span
from rlfuse.agents._resources import LLM, PromptTemplate, Resources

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


def connect(path: Path) -> sqlite3.Connection:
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


def _prepare(connection: sqlite3.Connection) -> None:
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


def attempt_from(row: sqlite3.Row) -> Attempt:
    fields = dict(row)
    del fields["deadline"]
    return Attempt(**fields)


def rollout_from(row: sqlite3.Row, attempt: Attempt | None) -> Rollout:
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
