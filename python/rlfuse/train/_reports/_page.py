"""`rlfuse report`: a run's troubles, curves and rollouts, as one page that needs nothing else."""

import base64
import hashlib
import html
import io
import json
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any

from rlfuse.train._checkpoint import check_version
from rlfuse.train._reports._display import printable
from rlfuse.train._reports._plot import History, draw, read_history
from rlfuse.train._reports._writers import ROLLOUTS_VERSION, STEP_FILE

MAX_BYTES = 50 << 20  # of rollouts in a page, which a browser holds at once

_RECENT_STEPS = 10
_MAX_CURVES = 24
_CURVES = (  # in this order, as far as a run has them
    "reward/mean|val/reward|distill/divergence",
    "entropy|kl|answer/tokens|answer/truncated|reward/equal_groups|grad_norm",
    "val/reward/source/.*",
    "reward/part/.*",
)
_INDENT = re.compile(r"(?:^|(?<=[\n\u2028\u2029]))    ")
_SAMPLE = re.compile(r"=== (.*): (?:reward (\S+?)|no reward)(, cut off)?")


def write_report(run: Path, output: Path | None = None) -> Path:
    """Return the page's path. The run may still be going."""
    if not run.is_dir():
        raise ValueError(f"{run} isn't a folder; expected a run's folder, after its first step")
    output = output or run / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output must end in .html, got {output}")
    history, files = read_history(run), _step_files(run)
    shown = _within_limit(files)
    rows = [row for path in shown for row in _read_rows(path)]
    page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    script = page.partition("<script>")[2].partition("</script>")[0]
    found = "".join(f"<li><b>{name}.</b> {advice}</li>" for name, advice in troubles(history))
    text = Template(page).substitute(
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=html.escape(printable(run.resolve().name)),
        summary=_summary(history),
        troubles=f'<ul id="troubles">{found}</ul>' if found else "<p>None of the usual ones.</p>",
        curves=_curves(run, history),
        coverage=_coverage(files, shown),
        rows=json.dumps(rows).replace("<", "\\u003c"),  # so that no text can end its element
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(text, encoding="utf-8")
    return output


def troubles(history: History) -> Iterator[tuple[str, str]]:
    """Yield the name of each that the last steps show, and what to do about it."""

    def recent(name: str) -> float:
        return fmean(list(history.get(name, {0: math.nan}).values())[-_RECENT_STEPS:])

    needs_contrast = not history.keys() & {"critic/loss", "distill/divergence"}
    if (equal := recent("reward/equal_groups")) >= 0.9 and needs_contrast:
        yield (
            f"{'Every' if equal == 1 else 'Nearly every'} group's rewards are equal",
            f"In the last steps {equal:.0%} of groups had nothing to learn from, at a mean reward "
            f"of {recent('reward/mean'):.3g}. The tasks may be too hard or too easy, or the "
            "reward may not find the answer in these replies.",
        )
    if (truncated := recent("answer/truncated")) > 0.5:
        yield (
            "Most replies are cut off",
            f"In the last steps {truncated:.0%} hit a limit. Raise rollout.max_new_tokens or the "
            "episode's limits, or see whether the model repeats itself.",
        )
    # That of continuous actions has no zero to fall towards.
    if "answer/tokens" in history and (entropy := list(history.get("entropy", {}).values())):
        window = min(max(len(entropy) // 5, 1), _RECENT_STEPS)
        first, last = fmean(entropy[:window]), fmean(entropy[-window:])
        if last < 0.3 * first:
            yield (
                "Entropy is collapsing",
                f"It fell from {first:.3g} to {last:.3g} nats, so replies grow alike. Unless the "
                "tasks are solved, try a lower train.lr, algorithm.kl_coef or "
                "algorithm.entropy_coef.",
            )
    if (missing := recent("reward/missing")) >= 1:
        yield (
            "Rewards are missing",
            f"In the last steps {missing:.3g} replies a step had none, and taught nothing.",
        )
    if skipped := sum(history.get("skipped_updates", {}).values()):
        yield (
            "Updates were skipped",
            f"{skipped:.0f} had a gradient that wasn't finite. Try a lower train.lr.",
        )


def _summary(history: History) -> str:
    text = f"Up to step {max(history['step'].values()):.0f}."
    if scores := history.get("val/reward"):
        steps = sorted({min(scores), max(scores, key=scores.__getitem__), max(scores)})
        each = ", ".join(f"{scores[step]:.3g} at step {step:.0f}" for step in steps)
        text += f" Validation reward: {each}."
    return text


def _curves(run: Path, history: History) -> str:
    names = [
        name
        for pattern in _CURVES
        for name in history
        if re.fullmatch(pattern, name) and name.isprintable()
    ][:_MAX_CURVES]
    if not names:
        return "<p>There are no metrics yet.</p>"
    figure, picture = draw([run], metrics=names, labels=["run"]), io.BytesIO()
    figure.legends.clear()
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(picture, format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<img alt="{html.escape(", ".join(names))}" src="{source}">'


def _step_files(run: Path) -> list[Path]:
    """The latest first. Samples stand in where a step has no rollouts, as in older runs."""
    files = {
        (int(match[2]), match[1] == "train"): path
        for path in (*run.glob("samples/*.txt"), *run.glob("rollouts/*.jsonl"))
        if (match := STEP_FILE.fullmatch(path.stem))
    }
    return [files[key] for key in sorted(files, reverse=True)]


def _within_limit(files: list[Path]) -> list[Path]:
    """Thin out each split's steps evenly, and keep its last."""
    sizes = {path: path.stat().st_size for path in files}
    stride = math.ceil(sum(sizes.values()) / MAX_BYTES) or 1
    splits = ([path for path in files if path.name.startswith(x)] for x in ("train", "val"))
    kept = {path for split in splits for path in split[::stride]}
    return [path for path in files if path in kept]


def _coverage(files: list[Path], shown: list[Path]) -> str:
    if not files:
        return "The run has written none; log.rollouts sets how many it writes."
    text = "The latest come first. A green reply has a positive advantage, a red a negative one."
    if len(shown) < len(files):
        text += f" For its size, this page has {len(shown)} of the run's {len(files)} files."
    if any(path.suffix == ".txt" for path in shown):
        text += " Steps without a file in rollouts/ show their samples."
    return text


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    text = path.read_text(encoding="utf-8", errors="replace")
    if path.suffix == ".txt":
        yield from _sample_rows(path.stem, text)
        return
    # What follows the last line break is empty, or still being written.
    for number, line in enumerate(text.split("\n")[:-1], start=1):
        try:
            row = dict(json.loads(line, parse_constant=lambda _: None))
        except (TypeError, ValueError, RecursionError):
            raise ValueError(f"{path}, line {number}: expected a JSON object") from None
        check_version(path, row.get("format_version"), ROLLOUTS_VERSION)
        yield row


def _sample_rows(name: str, text: str) -> Iterator[dict[str, Any]]:
    """Only headings and labels begin a line: all else is indented."""
    split, _, step = name.partition("-")
    for block in re.split(r"\n(?==== )", text)[1:]:
        heading, _, body = block.partition("\n")
        if not (match := _SAMPLE.fullmatch(heading)):
            continue
        _, *pieces = re.split(r"(?m)^(\S.*):\n", body)
        messages = [
            {"role": label, "content": _INDENT.sub("", content).rstrip("\n")}
            for label, content in zip(pieces[::2], pieces[1::2], strict=True)
        ]
        texts = {message["role"]: message["content"] for message in messages}
        yield {
            "split": split,
            "step": int(step),
            "group": match[1],
            "task": match[1],
            "reward": match[2] and float(match[2]),
            "truncated": bool(match[3]),
            "finish_reason": "length" if match[3] else "stop",
            "prompt": texts.get("prompt"),
            "reply": texts.get("answer", ""),
            "error": texts.get("error"),
            "transcript": [m for m in messages if m["role"] not in ("prompt", "answer", "error")],
        }
