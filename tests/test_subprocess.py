"""Commands and Python children: results, time limits, crashes, and nothing left running."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from rlfuse import _subprocess
from rlfuse._subprocess import Child, ChildEnded, ChildRaised

PATIENT = 120
SLEEP = ["sleep", "600"]


def holder():
    class Holder:  # local, so that it is sent by value
        def run(self, function, *arguments):
            return function(*arguments)

    return Holder


def run(child, function, *arguments, timeout=PATIENT):
    return child.call("run", function, *arguments, timeout=timeout)


@pytest.fixture(params=["spawn", "fork", "clone"])
def kind(request):
    return request.param


@pytest.fixture
def make(kind):
    with ExitStack() as stack:

        def started(child):
            stack.callback(child.stop, 0)
            return child

        if kind == "fork":
            yield lambda: started(Child.fork(holder()()))
            return
        first = started(Child.spawn())
        first.load(holder(), timeout=PATIENT)
        yield lambda: started(first.clone(timeout=PATIENT)) if kind == "clone" else first


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def all_end(pids):
    deadline = time.monotonic() + 60
    while (left := [pid for pid in pids if not ended(pid)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    return not left


def test_a_child_returns_results_and_survives_errors(make):
    child = make()
    assert run(child, os.getpid) == child.pid != os.getpid()
    assert run(child, bytes.upper, b"a" * 3_000_000) == b"A" * 3_000_000
    with pytest.raises(ChildRaised, match=r"KeyError: 'unit' \(.*, line"):
        run(child, lambda: {}["unit"])
    with pytest.raises(ChildRaised, match="cannot pickle"):
        run(child, lambda: threading.Lock())
    with pytest.raises(TypeError, match="cannot pickle"):
        run(child, id, threading.Lock())
    assert asyncio.run(child.call_async("run", abs, -2)) == 2
    child.stop()
    assert not child.alive
    with pytest.raises(ChildEnded):
        run(child, abs, 1)


def test_a_time_limit_kills_the_child_and_all_that_it_started(make):
    child = make()
    pids = run(
        child, lambda: [subprocess.Popen(SLEEP, start_new_session=own).pid for own in (False, True)]
    )
    with pytest.raises(TimeoutError, match=r"timed out after 0\.2 s"):
        run(child, lambda: 9**9 ** int("99"), timeout=0.2)  # never lets go of the GIL
    assert all_end([child.pid, *pids])


def test_an_exit_is_seen_though_a_fork_holds_the_channel(make, kind):
    child = make()
    with pytest.raises(ChildEnded, match="ended" if kind == "clone" else "exited with status 3"):
        run(child, lambda: os._exit(3) if os.fork() else time.sleep(600))


@pytest.mark.parametrize("kind", ["fork"])
def test_a_frozen_child_does_not_block_a_long_request(make):
    child = make()
    os.kill(child.pid, signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        run(child, len, b"a" * 10_000_000, timeout=0.1)


@pytest.mark.parametrize("kind", ["fork"])
def test_an_awaited_call_can_be_killed_or_cancelled(make):
    async def main():
        killed, cancelled = make(), make()
        asyncio.get_running_loop().call_later(0.05, killed.kill)
        with pytest.raises(ChildEnded, match="was ended by signal 9"):
            await killed.call_async("run", time.sleep, 600)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cancelled.call_async("run", time.sleep, 600), 0.05)
        assert ended(cancelled.pid)

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["fork"])
def test_forks_draw_their_own_random_numbers(make):
    np.random.seed(0)
    assert len({run(make(), lambda: np.random.rand()) for _ in range(2)}) == 2


def test_a_new_python_finds_added_paths_skips_torch_and_exits_cleanly(tmp_path, monkeypatch):
    (tmp_path / "added.py").write_text(
        "import atexit, os, sys\n"
        "from rlfuse import rewards\n"
        "atexit.register(os.mkdir, __file__ + '.closed')\n"
        "def has_torch(): return 'torch' in sys.modules\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child = Child.spawn()
    child.load(__import__, "added", timeout=PATIENT)
    assert not child.call("has_torch", timeout=PATIENT)
    child.stop(PATIENT)
    assert (tmp_path / "added.py.closed").exists()


STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
started = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, ESCAPE)]
print(os.getpid(), *(one.pid for one in started), flush=True)
"""
OWNER = """
import builtins, importlib.util, sys, time
sys.modules["rlfuse"] = importlib.util.module_from_spec(importlib.util.find_spec("rlfuse"))
from rlfuse._subprocess import Child, start
kind, code = sys.argv[1:]
if kind == "command":
    start([sys.executable, "-c", code])
    time.sleep(600)
if kind == "fork":
    child = Child.fork(builtins)
else:
    child = first = Child.spawn()
    first.load(__import__, "builtins", timeout=600)
    child = first.clone(timeout=600) if kind == "clone" else first
child.call("exec", code, {}, timeout=600)
"""


@pytest.mark.parametrize("kind", ["command", "spawn", "fork", "clone"])
def test_everything_ends_with_a_killed_owner(kind):
    by_kernel = kind in ("spawn", "clone") and sys.platform == "linux"
    code = STUBBORN.replace("ESCAPE", str(not by_kernel))
    code += "9**9 ** int('99')" if by_kernel else "time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", OWNER, kind, code], stdout=-1) as owner:
        pids = list(map(int, owner.stdout.readline().split()))
        pids += [one.pid for one in psutil.Process(owner.pid).children(recursive=True)]
        owner.kill()
        assert len(set(pids)) >= 3
        assert all_end(pids)


def test_stopping_a_command_ends_its_tree_and_its_output_explains(tmp_path):
    code = STUBBORN.replace("ESCAPE", "True").replace("SIG_IGN", "SIG_DFL") + "time.sleep(600)"
    with (tmp_path / "log").open("a+b") as log:
        assert _subprocess.with_output("it failed", log) == "it failed"
        process = _subprocess.start([sys.executable, "-c", code], stdout=log)
        while len(pids := _subprocess.output_tail(log).split()) < 3:
            assert process.poll() is None
            time.sleep(0.02)
        _subprocess.stop(process)
        assert process.returncode == -signal.SIGTERM
        assert all_end(list(map(int, pids)))
        assert _subprocess.with_output("it failed", log).endswith(f"ends: {' '.join(pids)}")
