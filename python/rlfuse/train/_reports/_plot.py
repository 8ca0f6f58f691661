"""`rlfuse plot`: read runs' metrics back, and draw them."""

import difflib
import json
import math
import os
import textwrap
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from rlfuse.train._run_folder import read_facts

MAX_LINE_BYTES = 1 << 20

History = dict[str, dict[float, float]]
"""Each metric's finite values, by step."""
_USUAL = ("reward/mean", "val/reward", "entropy", "answer/tokens", "grad_norm", "time/step")
_COLUMNS = 3
_TITLE_WIDTH = 38
_FEW_POINTS = 30  # up to here each point gets a mark
_WINDOWS = 50  # by default, this many smoothing windows span the longest curve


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


def plot_runs(
    runs: Sequence[Path],
    output: Path | None = None,
    *,
    metrics: Sequence[str] = (),
    labels: Sequence[str] = (),
    x: str = "step",
    smooth: int | None = None,
) -> Path:
    """Draw a panel for each metric with a line for each run, and return the picture's path."""
    if output is None:
        output = runs[0] / "plot.png" if len(runs) == 1 and runs[0].is_dir() else Path("plot.png")
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output must end in .png, .svg or .pdf, got {output}")
    figure = draw(runs, metrics=metrics, labels=labels, x=x, smooth=smooth)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)
    return output


def draw(
    runs: Sequence[Path],
    *,
    metrics: Sequence[str] = (),
    labels: Sequence[str] = (),
    x: str = "step",
    smooth: int | None = None,
) -> Any:
    try:
        from matplotlib import rc_context
    except ImportError:
        raise ImportError("plots need matplotlib: install rlfuse[train]") from None
    if labels and len(labels) != len(runs):
        raise ValueError(f"--labels needs one for each of the {len(runs)} runs, got {len(labels)}")
    if smooth is not None and smooth < 1:
        raise ValueError(f"--smooth must be at least 1, got {smooth}")
    histories = [read_history(run) for run in runs]
    for run, history in zip(runs, histories, strict=True):
        if x not in history:
            raise ValueError(f"{run} has no {x} to plot against")
    names = _choose(metrics, histories)
    with rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        return _figure(histories, labels or _labels(runs), names, x, smooth)


def _figure(
    histories: Sequence[History],
    labels: Sequence[str],
    names: Sequence[str],
    x: str,
    smooth: int | None,
) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    columns = 2 if len(names) == 4 else min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(4 * columns, 6), 2.8 * rows + 0.6), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{n % 10}", "linestyle": ("-", "--", ":")[n // 10 % 3]}
        for n in range(len(histories))
    ]
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, place)
        longest = max(len(history.get(name, ())) for history in histories)
        window = smooth or max(longest // _WINDOWS, 1)
        for history, style in zip(histories, styles, strict=True):
            line = {**style, "marker": "." if longest <= _FEW_POINTS else ""}
            _curve(axes, history.get(name, {}), {0: 0, **history[x]}, window, line)
        title = name if window == 1 else f"{name}, mean of {window}"
        axes.set(title=textwrap.fill(title, _TITLE_WIDTH), xlabel=x)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    handles = [Line2D([], [], **style) for style in styles]
    across = max(int(figure.get_figwidth() * 11) // (max(map(len, labels)) + 8), 1)
    figure.legend(handles, labels, loc="outside upper center", ncols=across, frameon=False)
    return figure


def _curve(
    axes: Any,
    values: dict[float, float],
    places: dict[float, float],
    window: int,
    style: dict[str, Any],
) -> None:
    steps = sorted(values.keys() & places.keys())
    xs, ys = [places[step] for step in steps], np.array([values[step] for step in steps])
    if steps and window > 1:
        axes.plot(xs, ys, alpha=0.2, linewidth=0.8, **style)
        counts = np.minimum(np.arange(1, len(ys) + 1), window)
        ys = np.convolve(ys, np.ones(min(window, len(ys))))[: len(ys)] / counts
    axes.plot(xs, ys, **(style | {"marker": "."} if len(steps) == 1 else style))


def _choose(patterns: Sequence[str], histories: Sequence[History]) -> list[str]:
    known = sorted({name for history in histories for name in history} - {"step"})
    if not known:
        raise ValueError("there are no metrics to plot yet")
    if not patterns:
        return [name for name in _USUAL if name in known] or known[: len(_USUAL)]
    names = []
    for pattern in patterns:
        matches = [name for name in known if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            nearest = difflib.get_close_matches(pattern, known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"they have {', '.join(known)}"
            raise ValueError(f"no run has the metric {pattern}; {hint}")
        names += matches
    return list(dict.fromkeys(names))


def _labels(runs: Sequence[Path]) -> list[str]:
    """Name each run by what its path doesn't share with the others."""
    folders = [run.parent if run.name == "metrics.jsonl" else run for run in runs]
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]
