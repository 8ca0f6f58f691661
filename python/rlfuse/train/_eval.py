"""`rlfuse eval`: a policy's validation, greedy and sampled, with pass@k."""

import json
import math
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from rlfuse._user_code import is_spec
from rlfuse.config import (
    FLASH,
    EvalSection,
    build_config,
    eval_options,
    read_resolved,
    read_settings,
)
from rlfuse.rollout import RolloutWorker
from rlfuse.train._job import AttemptSummary, Job, Summary, build_job, check_extra, for_json
from rlfuse.train._reports._display import Display, is_language, score
from rlfuse.train._run_folder import read_facts

FORMAT_VERSION = 1
_ROUNDING = 1e-9  # weighted rewards that should add up to the threshold may fall just short
# The top-p of a run that replayed it may be turned off.
_NOT_INHERITED = ("log.", "rollout.replay_support", "rollout.placement", "algorithm.critic_path")
_TRAINING_ONLY = re.compile(
    r"train\.(?!val_episodes|timeout|max_restarts)|log\.|run\.dir|data\.shuffle|rollout\.replay_support"
)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    greedy: Summary
    sampled: Summary | None
    threshold: float
    pass_at: dict[int, float]


def run_eval(target: str, words: Sequence[str]) -> None:
    check_extra()
    config, options = read_eval(target, words)
    job = build_job(config)
    job.check()
    display = Display(0)
    display.say(f"Evaluating {config.model.path}")
    display.note(job.description.splitlines()[1:])  # the first line is about training
    with _workers(job) as workers:
        result = evaluate(job, workers, options)
    display.note([*result.greedy.notes, *(result.sampled.notes if result.sampled else ())])
    display.say("\n".join(_describe(result)))
    if options.output:
        _write(result, config.model.path, Path(options.output).expanduser())
        display.say(f"Wrote {options.output}")


def read_eval(target: str, words: Sequence[str]) -> tuple[Any, EvalSection]:
    """Return the config whose validation to run, and the `eval` keys."""
    own = [word for word in words if word.startswith("eval.")]
    options = eval_options(own)
    output = Path(options.output).expanduser() if options.output else None
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ValueError(f"eval.output must name a file in a folder that exists, got {output}")

    folder, others = Path(target).expanduser(), [word for word in words if word not in own]
    is_run = (folder / "run.json").is_file()
    saved = _run_settings(folder) if is_run else {"model.path": target}
    settings = read_settings(saved, others)
    changed = {key for key, value in settings.items() if key not in saved or saved[key] != value}
    objects = read_facts(folder).get("objects", ()) if is_run else ()
    has_train = "data.train" in changed or (is_run and "train_data" not in objects)
    if settings.get("data.val") and not has_train:  # or the demo's sums would choose the reward
        settings["data.train"] = settings["data.val"]
        settings["data.train_split"] = settings.get("data.val_split")
    config = build_config(settings)
    if unused := sorted(filter(_TRAINING_ONLY.match, changed)):
        raise ValueError(f"{unused[0]} has no effect on rlfuse eval")
    if is_run:
        _check_run(folder, objects, settings, changed)
    return config, options


def _run_settings(folder: Path) -> dict[str, Any]:
    """Return what a run's validation depends on, less what this machine lacks."""
    saved = read_settings(folder / "config.yaml")
    if chosen := read_resolved(folder).get("reward.name"):
        saved["reward.name"] = chosen
    unneeded = list(_NOT_INHERITED)
    if find_spec("vllm") is None:
        unneeded += ["rollout.engine", "rollout.tensor_parallel_size", "rollout.gpu_memory"]
    if saved.get("model.attention") == FLASH and find_spec("flash_attn") is None:
        unneeded.append("model.attention")
    own = any(is_spec(str(saved.get(f"algorithm.{key}"))) for key in ("objective", "advantage"))
    if own or saved.get("algorithm.teacher"):  # they serve training only
        unneeded += ["algorithm.", "episode.placement", "episode.discount"]
    kept = {
        key: value
        for key, value in saved.items()
        if not key.startswith(tuple(unneeded))
        or (key == "algorithm.num_generations" and value != 1)
    }
    return {**kept, "model.path": str(folder / "model")}


def _check_run(
    folder: Path, objects: Sequence[str], settings: Mapping[str, Any], changed: Set[str]
) -> None:
    """`objects` were given to the run in Python, so its config.yaml holds defaults for them."""
    if "model.path" not in changed and not (folder / "model").is_dir():
        raise ValueError(
            f"{folder} has no model yet; finish the run, or name a model with model.path"
        )
    held_out = "train_data" in objects and not settings.get("data.val")
    if ("val_data" in objects or held_out) and not changed & {"data.val", "data.train"}:
        raise ValueError(f"{folder} was given its tasks in Python; name them with data.val")
    named = any(key.startswith(("reward.name", "reward.parts")) for key in changed)
    if {"reward", "agent"}.intersection(objects) and not named:
        raise ValueError(f"{folder} was given its rewards in Python; name them with reward.name")


def evaluate(
    job: Job[Any, Any], workers: RolloutWorker[Any, Any], options: EvalSection
) -> Evaluation:
    samples = options.samples
    if samples is None:
        usual = getattr(getattr(job.config, "algorithm", None), "num_generations", None)
        samples = max(options.k) if options.k else usual or int(options.threshold is not None)
    greedy = job.plan.validate(workers.rollout)
    sampled = job.plan.validate(workers.rollout, samples) if samples else None
    threshold = 1.0 if options.threshold is None else options.threshold
    pass_at = {}
    # An episode's return has no pass mark but the one that the user gives.
    if sampled and (options.k or options.threshold is not None or is_language(sampled)):
        ks = options.k or [*(2**power for power in range((samples - 1).bit_length())), samples]
        pass_at = {k: pass_at_k(sampled.attempts, k, threshold) for k in sorted(ks)}
    return Evaluation(greedy=greedy, sampled=sampled, threshold=threshold, pass_at=pass_at)


def pass_at_k(attempts: Sequence[AttemptSummary], k: int, threshold: float) -> float:
    """The mean over tasks of `1 - C(failures, k) / C(attempts, k)`; a missing reward fails.

    That is the chance that k of a task's attempts, drawn without replacement, hold a pass.
    """
    tasks = defaultdict(list)
    for attempt in attempts:
        passed = math.isfinite(attempt.reward) and attempt.reward >= threshold - _ROUNDING
        tasks[attempt.group].append(passed)
    if (fewest := min(map(len, tasks.values()))) < k:
        raise ValueError(f"pass@{k} needs {k} attempts at each task, but one has {fewest}")
    return fmean(
        1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)
        for passes in tasks.values()
    )


@contextmanager
def _workers(job: Job[Any, Any]) -> Iterator[RolloutWorker[Any, Any]]:
    from rlfuse.train._actors import workers_on_ray

    logs = Path(tempfile.mkdtemp(prefix="rlfuse-eval-"))
    with job.services(logs), workers_on_ray(job) as workers:
        yield workers
    shutil.rmtree(logs)  # kept after an error, whose message may point there


def _describe(result: Evaluation) -> Iterator[str]:
    yield f"Greedy:  {score(result.greedy)}"
    if result.sampled:
        yield f"Sampled: {score(result.sampled)}"
    for k, share in result.pass_at.items():
        yield f"{f'pass@{k}':<8} {share:.1%}"
    if result.pass_at:
        yield f"An attempt passes with a reward of at least {result.threshold:g}."


def _write(result: Evaluation, model: str, path: Path) -> None:
    def summary(one: Summary) -> dict[str, Any]:
        attempts = [asdict(each) | {"reward": for_json(each.reward)} for each in one.attempts]
        for attempt in attempts:
            del attempt["place"]  # nothing is learned here
        metrics = {name: for_json(value) for name, value in one.metrics.items()}
        return {"metrics": metrics, "attempts": attempts}

    content = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "threshold": result.threshold,
        **{f"pass@{k}": share for k, share in result.pass_at.items()},
        "greedy": summary(result.greedy),
        "sampled": summary(result.sampled) if result.sampled else None,
    }
    path.write_text(json.dumps(content, indent=1, default=str) + "\n")
