"""Virtual environments outside the checkout, to install rlfuse in as a user does."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
FUSED_LOSS = """
import torch, rlfuse
hidden = torch.randn(2, 5, 8, requires_grad=True)
weight, tokens, advantages = torch.randn(99, 8), torch.randint(99, (2, 5)), torch.randn(2, 1)
rlfuse.linear_policy_loss(hidden, weight, tokens, None, advantages).loss.backward()
logprobs = (hidden @ weight.T).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
(expected,) = torch.autograd.grad(-(advantages * logprobs).mean(), hidden)
torch.testing.assert_close(hidden.grad, expected)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "gomp" in line}
assert len(runtimes) == 1, runtimes
print(rlfuse.active_backend("cpu"), torch.__version__, rlfuse.__file__)
"""


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)  # `make dist` puts it there
    return path


class Environment:
    """`borrowed` is a folder of packages that it has from the start, without their .pth files."""

    def __init__(self, folder, borrowed=None):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        if borrowed:
            (self.packages / "borrowed.pth").write_text(f"{borrowed}\n")

    def pip(self, *words):
        pip = Path(sysconfig.get_path("scripts"), "pip")
        return self._run(pip, "--python", self.folder / "bin/python", *words)

    def install(self, *words):
        return self.pip("install", "--no-compile", *words)

    def run(self, program, *words):
        return self._run(self.folder / "bin" / program, *words)

    def fused_loss(self):
        """Check a loss's gradient, and return torch's version."""
        backend, torch_version, origin = self.run("python", "-c", FUSED_LOSS).split()
        assert backend == "cpu"
        assert Path(origin).is_relative_to(self.packages)
        return torch_version

    def _run(self, *command):
        dropped = ("PYTHONPATH", "RAY_ADDRESS", "RLFUSE_BACKEND", "TRITON_INTERPRET")
        done = subprocess.run(
            command,
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if name not in dropped},
            capture_output=True,
            text=True,
            timeout=3600,
            check=False,
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout
