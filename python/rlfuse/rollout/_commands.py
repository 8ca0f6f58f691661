"""Start servers that end with the process that started them, however that one ends."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

REPEATABLE = {"PYTHONHASHSEED": "0"}  # or a server's sets would change order with each start

_GRACE_SECONDS = 5.0
_TAIL_BYTES = 600


def locate_command(words: Sequence[str], key: str) -> list[str]:
    """Look beside this Python first, so that its virtual environment needn't be activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    program = shutil.which(os.path.expanduser(words[0]), path=path)
    if program is None:
        hint = "; give each argument as an item of its own" if " " in words[0] else ""
        raise ValueError(f"{key}: there is no program {words[0]!r}{hint}")
    return [os.path.abspath(program), *map(_located, words[1:])]


def _located(word: str) -> str:
    """A worker on a cluster has a working directory of its own."""
    is_file = bool(os.path.splitext(word)[1]) and os.path.isfile(word)
    return os.path.abspath(word) if is_file else word


def guarded(words: Sequence[str]) -> list[str]:
    """Return the command to start, in a new session, in place of a located one."""
    guard = Path(__file__).with_name("_guard.py")
    return [sys.executable, "-P", str(guard), str(os.getpid()), *words]


def start(words: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    options["env"] = {**REPEATABLE, **os.environ, **options.get("env", {})}
    return subprocess.Popen(guarded(words), start_new_session=True, **options)


def stop(process: subprocess.Popen[bytes]) -> None:
    """The guard then ends the rest of its group."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(_GRACE_SECONDS)


def kill_tree(root: psutil.Process) -> None:
    """Descendants may have left its group, as MCP servers do; orphans are only in its group."""
    if not root.is_running() and psutil.pid_exists(root.pid):
        return  # it ended long ago, and another process has its id
    with suppress(psutil.Error):
        for process in root.children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(root.pid, signal.SIGKILL)
    with suppress(psutil.Error):
        root.kill()  # it may lead no group


def last_words(log: IO[bytes]) -> str:
    """The end of a server's log, as the end of a message."""
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    text = " ".join(tail.decode(errors="replace").split())
    return f"; its output ends: {text}" if text else ""
