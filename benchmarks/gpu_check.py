"""Everything that needs a GPU, offline, into one results file. Exits non-zero if a step fails.

python benchmarks/gpu_check.py RESULTS.json [--rehearse]

It uses the packages that this Python already has. `--rehearse` takes the same steps without a GPU,
on tiny benchmarks and a few tests.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
GPU_SECONDS, REHEARSAL_SECONDS = 525, 1800
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
MODEL_TESTS = {"tree": "models/test_tree_kernels.py", "training": "train/test_on_device.py"}
# The doctor's checks, on one backend and device.
DOCTOR = "import sys, rlfuse._doctor as d; sys.exit('; '.join(d.find_problems(*sys.argv[1:])) or 0)"


def _inherited_path() -> list[str]:
    """Absolute, as the steps run in another folder."""
    return [os.path.abspath(x) for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x]


class Check:
    """Runs steps within one time limit. The file is rewritten after each, so none is lost."""

    def __init__(self, results: Path, scratch: Path, seconds: float) -> None:
        self.results, self.scratch = results, scratch
        self.deadline = time.monotonic() + seconds
        path = os.pathsep.join([str(scratch / "site"), *_inherited_path()])
        self.environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        self._lock = threading.Lock()
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        self.report: dict[str, Any] = {
            "version": 1,
            "gpu": gpu,
            "torch": torch.__version__,
            "steps": {},
        }

    def run(self, name: str, command: list[Any], share: float, **environment: str) -> bool:
        """`share` is the part of the time left that this step may take."""
        start, log = time.monotonic(), self.scratch / f"{name}.log"
        self.note(name, "cut off")  # until it ends
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=self.scratch,
                env=self.environment | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = "failed" if process.wait(share * (self.deadline - start)) else "passed"
            except subprocess.TimeoutExpired:
                status = "out of time"
                # Interrupted, pytest still reports what it has.
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        step = {"seconds": round(time.monotonic() - start), "output": log.read_text()[-20_000:]}
        with contextlib.suppress(OSError, ValueError):
            step["results"] = json.loads((self.scratch / f"{name}.json").read_text())
        self.note(name, status, **step)
        return status == "passed"

    def note(self, name: str, status: str, **details: Any) -> None:
        with self._lock:
            self.report["steps"][name] = {"status": status, **details}
            partial = self.results.with_suffix(".partial")
            partial.write_text(json.dumps(self.report, indent=1) + "\n")
            partial.replace(self.results)
        if status != "cut off":
            print(f"{name}: {status}", flush=True)
        if status in ("failed", "out of time"):
            print(details["output"][-3000:], flush=True)


def sanitize(check: Check, tool: str, backend: str, rehearse: bool) -> None:
    name, command = f"{tool} on {backend}", [sys.executable, "-c", DOCTOR, backend, "cuda"]
    if rehearse:
        command[-2:] = "cpu", "cpu"
    elif shutil.which("compute-sanitizer"):
        # Triton's keep their Python names. Mangled ones, such as torch's, begin with _Z.
        only = ["--kernel-name", "kns=rlfuse" if backend == "cuda" else "regex=^_[a-z]"]
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only, *command]
    else:
        return check.note(name, "skipped: compute-sanitizer is not installed")
    # Otherwise all tensors lie in a few large allocations, and an overrun goes unseen.
    check.run(name, command, 0.55, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def suite(check: Check, rehearse: bool) -> None:
    command = [*PYTEST, ROOT / "tests" / "ops", "-m", "triton or cuda"]
    if importlib.util.find_spec("xdist"):  # Most of the time goes into compiling Triton kernels.
        command += ["-n", str(min(12, os.cpu_count() or 1))]
    environment = {"OMP_NUM_THREADS": "1"}
    if rehearse:
        command += ["-k", "hazards or test_linear and cuda"]
        environment["RLFUSE_TEST_AS_GPU"] = "1"
    check.run("tests", command, 0.55, **environment)


def with_models(check: Check, name: str, tests: str, rehearse: bool) -> None:
    """In bf16, on sdpa and on flash-attn. A rehearsal stands in for flash-attn, or skips it."""
    if not importlib.util.find_spec("transformers"):
        return check.note(name, "skipped: transformers is not installed")
    command = [*PYTEST, ROOT / "tests" / tests, "-k"]
    check.run(name, [*command, "bf16 and not flash"], 0.4)
    if not (rehearse or importlib.util.find_spec("flash_attn")):
        return check.note(f"{name} on flash-attn", "skipped: flash-attn is not installed")
    check.run(f"{name} on flash-attn", [*command, "bf16 and flash"], 0.3)


def steps(check: Check, rehearse: bool) -> None:
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    install += ["-C", f"cmake.define.RLFUSE_TESTING={rehearse}", "--target", "site"]
    if not check.run("build", [*install, ROOT], 0.4):
        return
    with ThreadPoolExecutor(10) as pool:
        started = [pool.submit(suite, check, rehearse)]
        started += [
            pool.submit(with_models, check, *step, rehearse) for step in MODEL_TESTS.items()
        ]
        started += [
            pool.submit(sanitize, check, tool, backend, rehearse)
            for tool in ("memcheck", "racecheck", "synccheck")
            for backend in ("cuda", "triton")
        ]
        started += [
            pool.submit(check.run, "doctor", [sys.executable, "-m", "rlfuse", "doctor"], 0.55)
        ]
    for step in started:
        step.result()
    benchmarks = [
        *PYTEST,
        ROOT / "benchmarks",
        "--benchmark-json=benchmarks.json",
        "--benchmark-quiet",
    ]
    check.run("benchmarks", benchmarks, 0.75)
    if importlib.util.find_spec("transformers"):
        folder = ROOT / "benchmarks"
        check.run("model", [sys.executable, folder / "model_step.py", "model.json"], 0.7)
        check.run("tree speed", [sys.executable, folder / "prefix_tree.py", "tree speed.json"], 1)
    else:
        check.note("model", "skipped: transformers is not installed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("this torch sees no GPU; --rehearse runs without one")
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(
            arguments.results,
            Path(scratch),
            REHEARSAL_SECONDS if arguments.rehearse else GPU_SECONDS,
        )
        check.report["rehearsal"] = arguments.rehearse
        if arguments.rehearse:
            check.environment["RLFUSE_BENCH_TINY"] = "1"
        steps(check, arguments.rehearse)
    return any(
        step["status"] in ("failed", "out of time") for step in check.report["steps"].values()
    )


if __name__ == "__main__":
    sys.exit(main())
