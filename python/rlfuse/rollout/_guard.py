"""`python _guard.py OWNER_PID COMMAND...` becomes the command, which then can't outlive its owner.

It must lead a process group. It is run by its path, as importing the package would import torch.
"""

import os
import signal
import sys
import time

import psutil

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2.0


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _watch(owner: psutil.Process, command: int) -> None:
    """End the whole group, this watcher included, once the owner or the command has gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.closerange(0, 3)  # whoever reads the command's pipes must see them end with it
    while os.getppid() == command and _is_alive(owner):
        time.sleep(_POLL_SECONDS)
    os.killpg(command, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while os.getppid() == command and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    os.killpg(command, signal.SIGKILL)


def _main() -> None:
    owner, command = psutil.Process(int(sys.argv[1])), os.getpid()
    if os.fork() == 0:
        _watch(owner, command)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    _main()
