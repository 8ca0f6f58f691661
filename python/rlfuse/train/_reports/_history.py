"""Read a run's metrics back."""

import json
import math
from pathlib import Path
from typing import Any

from rlfuse.train._run_folder import read_facts

MAX_LINE_BYTES = 1 << 20

History = dict[str, dict[float, float]]
"""Each metric's finite values, by step."""


def read_history(run: Path) -> History:
    """`run` is a run's folder or its `metrics.jsonl`. The run may still be writing."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    if not path.is_file():
        raise ValueError(f"{path} doesn't exist; expected a run's folder, after its first step")
    history: History = {}
    _add(history, {"step": 0, "val/reward": _baseline(path.parent)})
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
            row = _parse(line)
            if _is_number(row.get("step")):
                _add(history, row)
            elif line.strip() and (line.endswith(b"\n") or file.read(1)):  # not a torn last line
                raise ValueError(f"{path}, line {number}: expected a JSON object with a step")
    return history


def _baseline(run: Path) -> Any:
    return read_facts(run).get("val_reward_before") if (run / "run.json").is_file() else None


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def _add(history: History, row: dict[str, Any]) -> None:
    for name, value in row.items():
        if _is_number(value):
            history.setdefault(name, {})[row["step"]] = value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
