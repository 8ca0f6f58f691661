"""Peak memory of the linear losses beyond their inputs and gradients, a process per contestant.

python benchmarks/memory.py RESULTS.json [WORD]

With WORD, only the contestants whose names hold it are measured again.
"""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from works import distill, linear, sparse
from works.base import ON_GPU, Work

CONTESTANTS = {
    "rlfuse, exact": linear.fused,
    "rlfuse, sampled": partial(sparse.policy_loss, sample_below=sparse.THETA),
    "rlfuse `linear_logprobs`, exact": sparse.logprobs,
    "rlfuse `linear_logprobs`, sampled": partial(sparse.logprobs, sample_below=sparse.THETA),
    **linear.peers(),
    "rlfuse distillation": partial(distill.fused, 0.5),
    "TRL, tile 4096 x 256, distillation": partial(distill.trl, 0.5, 4096, 256),
}
WORK = Work("memory", sparse.make_inputs, CONTESTANTS)


def _kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(name: str, times: int) -> int:
    inputs = distill.with_teacher(sparse.make_inputs(rows=times * linear.ROWS))
    # Compilers, imports and BLAS's buffers are not the loss's.
    WORK.run(name, inputs if times == 1 else distill.with_teacher(sparse.make_inputs()))
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
        before = _kibibytes("VmRSS") << 10
    WORK.run(name, inputs)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else _kibibytes("VmHWM") << 10
    return peak - before - sum(4 * leaf.numel() for leaf in inputs.leaves)


def main(results: Path, word: str = "") -> None:
    earlier = json.loads(results.read_text()) if word else []
    rows = [row for row in earlier if word not in row["contestant"]]
    names = [name for name in CONTESTANTS if word in name]
    cases = [(name, 10) for name in names if "rlfuse" in name] + [(name, 1) for name in names]
    for name, times in cases:
        command = [sys.executable, __file__, "--one", name, str(times)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        if (peak := json.loads(output.splitlines()[-1])) is not None:
            rows.append(
                {"contestant": name, "tokens": times * linear.ROWS * linear.LENGTH, "bytes": peak}
            )
            print(rows[-1])
    results.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1] != "--one":
        main(Path(sys.argv[1]), *sys.argv[2:])
    else:
        try:
            print(peak_bytes(sys.argv[2], int(sys.argv[3])))
        except ImportError:
            print("null")
