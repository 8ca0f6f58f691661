"""What the `log` keys ask for: samples to read, TensorBoard, and Weights & Biases."""

import json
import math
import re
import textwrap
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from rlfuse.config import Config
from rlfuse.train._checkpoint import replacing
from rlfuse.train._job import AttemptSummary, Reporter, Step, Summary
from rlfuse.train._reports._display import has_text, is_language, outcome, printable, shortened

_SAMPLES_VERSION = 1
_WANDB_VERSION = 1
MAX_CHARACTERS = 20_000  # of one prompt, answer, message or error


@contextmanager
def open_writers(config: Config, folder: Path) -> Iterator[list[Reporter]]:
    writers: list[Reporter] = [SampleWriter(folder / "samples", config.log.samples)]
    with ExitStack() as stack:
        if config.log.tensorboard:
            writers.append(stack.enter_context(closing(TensorBoardWriter(folder / "tensorboard"))))
        if config.log.wandb:
            wandb = WandbWriter(config, folder)
            stack.push(lambda kind, *_: wandb.close(failed=kind is not None))
            writers.append(wandb)
        yield writers


class SampleWriter:
    """A file for each step, so that going back to a checkpoint only removes files."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder = folder
        self._count = count

    def begin(self, baseline: Summary, done: int) -> None:
        for path in self._folder.glob("*.txt"):
            match = re.fullmatch(r"(?:train|val)-(\d+)", path.stem)
            if match and int(match[1]) > done:
                path.unlink()
        if not done:
            self._write("val", 0, baseline.attempts)

    def step(self, step: Step) -> None:
        # A Gymnasium run has thousands of steps, with nothing to read in them.
        attempts = step.rollouts.attempts
        if is_language(step.rollouts) or any(attempt.error for attempt in attempts):
            self._write("train", step.number, attempts)
        if step.validation:
            self._write("val", step.number, step.validation.attempts)

    def _write(self, split: str, step: int, attempts: Sequence[AttemptSummary]) -> None:
        chosen = [attempts[index] for index in _choose(attempts)[: self._count]]
        if not chosen:
            return
        title = (
            f"rlfuse samples, format {_SAMPLES_VERSION}: {split}, step {step}, "
            f"{len(chosen)} of {len(attempts)} attempts"
        )
        text = "\n\n".join([title, *("\n".join(_describe(attempt)) for attempt in chosen)])
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{split}-{step:06}.txt"
        path.write_text(printable(text) + "\n", encoding="utf-8")


def _choose(attempts: Sequence[AttemptSummary]) -> list[int]:
    """Order by interest: the first failure, then each task's best and worst, then the rest."""
    groups = defaultdict(list)
    for index, attempt in enumerate(attempts):
        groups[attempt.group].append(index)
    rewards = [one.reward if math.isfinite(one.reward) else -math.inf for one in attempts]
    failed = [index for index, attempt in enumerate(attempts) if attempt.error][:1]
    ends = [end(group, key=rewards.__getitem__) for group in groups.values() for end in (max, min)]
    return list(dict.fromkeys([*failed, *ends, *range(len(attempts))]))


def _describe(attempt: AttemptSummary) -> Iterator[str]:
    yield f"=== {attempt.origin or f'task {attempt.group + 1}'}: {outcome(attempt)}"
    parts = [_message(message) for message in attempt.transcript]
    if not parts and has_text(attempt):
        parts = [("prompt", attempt.prompt), ("answer", attempt.answer)]
    if attempt.error:
        parts.append(("error", attempt.error))
    for label, text in parts:
        yield f"{label}:"
        # Indented, so that no answer can pass for a heading.
        yield textwrap.indent(shortened(text, MAX_CHARACTERS), "    ")


def _message(message: Mapping[str, Any]) -> tuple[str, str]:
    """Beside its content a message may have tool calls, a tool's name and the like."""
    lines = [_as_text(message["content"])] if message.get("content") else []
    lines += [
        f"[{name}] {_as_text(value)}"
        for name, value in message.items()
        if name not in ("role", "content") and value not in (None, "", [], ())
    ]
    return str(message.get("role", "message")), "\n".join(lines)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class TensorBoardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def begin(self, baseline: Summary, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        # TensorBoard drops what earlier files hold from `purge_step` on.
        self._writer = SummaryWriter(str(self._folder), purge_step=done + 1 if done else 0)
        if not done:
            self._log(0, _baseline_numbers(baseline))

    def step(self, step: Step) -> None:
        self._log(step.number, _numbers(step))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # a run that is killed keeps all that its checkpoint has seen


class WandbWriter:
    """A W&B run can't go back, so a step that is taken again keeps its first numbers there."""

    def __init__(self, config: Config, folder: Path) -> None:
        import wandb

        self._state = folder / "wandb.json"
        self._id, self._sent = uuid.uuid4().hex[:16], -1
        if self._state.exists():
            state = json.loads(self._state.read_text())
            if state.get("format_version") != _WANDB_VERSION:
                raise ValueError(f"{self._state} is from another version of rlfuse")
            self._id, self._sent = state["id"], state["step"]
        try:
            self._run = wandb.init(
                project=config.log.wandb_project or "rlfuse",
                name=config.log.wandb_name or folder.resolve().name,
                id=self._id,
                dir=folder,
                config=asdict(cast(Any, config)),
                allow_val_change=True,
                resume="allow",
                reinit="create_new",  # the caller of `fit` may have a run of its own
                settings=wandb.Settings(
                    console="off",  # its capture would break the bar
                    # Its system monitor can ask a cloud's metadata address where it runs.
                    x_disable_stats=True,
                    x_disable_machine_info=True,
                    x_disable_meta=True,
                ),
            )
        except wandb.Error as error:
            raise ValueError(
                f"log.wandb: {error} (with WANDB_MODE=offline it needs no account or network)"
            ) from error

    def begin(self, baseline: Summary, done: int) -> None:
        self._log(0, _baseline_numbers(baseline))

    def step(self, step: Step) -> None:
        self._log(step.number, _numbers(step))

    def close(self, *, failed: bool = False) -> None:
        self._run.finish(exit_code=int(failed))

    def _log(self, step: int, numbers: dict[str, float]) -> None:
        if step <= self._sent:
            return
        self._run.log(numbers, step=step, commit=True)
        self._sent = step
        state = {"format_version": _WANDB_VERSION, "id": self._id, "step": step}
        with replacing(self._state) as partial:
            partial.write_text(json.dumps(state) + "\n")


def _numbers(step: Step) -> dict[str, float]:
    return {
        name: value
        for name, value in step.metrics().items()
        if isinstance(value, int | float) and name != "step"
    }


def _baseline_numbers(baseline: Summary) -> dict[str, float]:
    return {"val/reward": baseline.reward} if math.isfinite(baseline.reward) else {}
