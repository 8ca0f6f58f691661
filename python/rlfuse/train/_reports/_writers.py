"""What the `log` keys ask for: rollouts, samples to read, TensorBoard, and Weights & Biases."""

import json
import math
import re
import textwrap
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from rlfuse.config import Config
from rlfuse.train._checkpoint import replacing
from rlfuse.train._job import BY_SOURCE, AttemptSummary, Reporter, Step, Summary, for_json
from rlfuse.train._reports._display import has_text, is_language, outcome, printable, shortened

ROLLOUTS_VERSION = 1
STEP_FILE = re.compile(r"(train|val)-(\d+)")
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # to some readers, and JSON needn't escape them
_SAMPLES_VERSION = 1
_WANDB_VERSION = 1
MAX_CHARACTERS = 20_000  # of one prompt, answer, message or error


@contextmanager
def open_writers(config: Config, folder: Path) -> Iterator[list[Reporter]]:
    writers: list[Reporter] = [
        SampleWriter(folder / "samples", config.log.samples),
        RolloutWriter(folder / "rollouts", config.log.rollouts, config.log.rollouts_every),
    ]
    with ExitStack() as stack:
        if config.log.tensorboard:
            writers.append(stack.enter_context(closing(TensorBoardWriter(folder / "tensorboard"))))
        if config.log.wandb:
            wandb = WandbWriter(config, folder)
            stack.push(lambda kind, *_: wandb.close(failed=kind is not None))
            writers.append(wandb)
        yield writers


class _StepFiles(ABC):
    """A file for each step, so that going back to a checkpoint only removes files."""

    suffix: str

    def __init__(self, folder: Path, count: int, every: int = 1) -> None:
        self._folder, self._count, self._every = folder, count, every

    def begin(self, baseline: Summary, done: int) -> None:
        for path in self._folder.glob(f"*{self.suffix}"):
            match = STEP_FILE.fullmatch(path.stem)
            if match and int(match[2]) > done:
                path.unlink()
        if not done:
            self._write("val", 0, baseline.attempts)

    def step(self, step: Step) -> None:
        # A Gymnasium run has thousands of steps, with nothing to read in them.
        attempts = step.rollouts.attempts
        is_readable = is_language(step.rollouts) or any(attempt.error for attempt in attempts)
        if is_readable and step.number % self._every == 0:
            self._write("train", step.number, attempts, step.update.advantages)
        if step.validation:
            self._write("val", step.number, step.validation.attempts)

    def _write(
        self,
        split: str,
        step: int,
        attempts: Sequence[AttemptSummary],
        advantages: Sequence[float] = (),
    ) -> None:
        if not (attempts and self._count):
            return
        self._folder.mkdir(exist_ok=True)
        text = self._text(split, step, attempts, advantages) + "\n"
        path = self._folder / f"{split}-{step:06}{self.suffix}"
        path.write_text(text, encoding="utf-8", errors="backslashreplace")

    @abstractmethod
    def _text(
        self, split: str, step: int, attempts: Sequence[AttemptSummary], advantages: Sequence[float]
    ) -> str: ...


class RolloutWriter(_StepFiles):
    suffix = ".jsonl"

    def _text(
        self, split: str, step: int, attempts: Sequence[AttemptSummary], advantages: Sequence[float]
    ) -> str:
        where = {"format_version": ROLLOUTS_VERSION, "split": split, "step": step}
        rows = (where | _row(attempt, advantages) for attempt in attempts[: self._count])
        text = "\n".join(json.dumps(row, ensure_ascii=False, default=str) for row in rows)
        return _LINE_BREAK.sub(lambda match: json.dumps(match[0])[1:-1], text)


def _row(attempt: AttemptSummary, advantages: Sequence[float]) -> dict[str, Any]:
    parts, place = attempt.reward_parts, attempt.place
    details = {
        label: {name: value for name, value in part.items() if name != "score"}
        for label, part in parts.items()
    }
    return {
        "group": attempt.group,
        "task": attempt.origin,
        "data_source": attempt.source,
        "context": attempt.context,
        "prompt": attempt.prompt,
        "ground_truth": attempt.ground_truth,
        "reply": attempt.answer,
        "finish_reason": attempt.finish_reason,
        "truncated": attempt.truncated,
        "tokens": attempt.tokens,
        "reward": for_json(attempt.reward),
        "reward_parts": {label: part["score"] for label, part in parts.items()},
        "reward_details": {label: rest for label, rest in details.items() if rest},
        "advantage": for_json(advantages[place]) if advantages and place is not None else None,
        "error": attempt.error,
        "transcript": attempt.transcript,
    }


class SampleWriter(_StepFiles):
    suffix = ".txt"

    def _text(
        self, split: str, step: int, attempts: Sequence[AttemptSummary], advantages: Sequence[float]
    ) -> str:
        chosen = [attempts[index] for index in _choose(attempts)[: self._count]]
        title = (
            f"rlfuse samples, format {_SAMPLES_VERSION}: {split}, step {step}, "
            f"{len(chosen)} of {len(attempts)} attempts"
        )
        return printable("\n\n".join([title, *("\n".join(_describe(one)) for one in chosen)]))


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
    sources = {
        f"val/{name}": x for name, x in baseline.metrics.items() if name.startswith(BY_SOURCE)
    }
    return {"val/reward": baseline.reward, **sources} if math.isfinite(baseline.reward) else {}
