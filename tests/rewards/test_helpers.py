"""Rewards in helper processes: time limits, crashes, parallel calls and clean exits."""

import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from rlfuse.config import RewardSection
from rlfuse.data import Task
from rlfuse.rollout._reward import Reward

TASK = Task(prompt=(), answer="1")


def scores(spec, texts, kwargs=None, **keys):
    reward = pickle.loads(pickle.dumps(Reward(spec, kwargs, RewardSection(**keys))))
    with closing(reward), ThreadPoolExecutor(1) as threads:  # off the main thread, as in Ray
        return threads.submit(reward.score, [(TASK, text) for text in texts]).result(240)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def unruly(solution_str, **_):
    match solution_str:
        case "spin":
            return 9**9 ** int("99")  # never lets go of the GIL
        case "block":
            threading.Event().wait()
        case "exit":
            sys.exit(3)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise KeyError("unit")
    return 1


def test_a_call_that_hangs_or_dies_costs_only_its_own_answer():
    texts = ["ok", "spin", "block", "ok", "exit", "kill", "raise", "ok"]
    got = dict(enumerate(scores(unruly, texts, timeout=2, workers=2)))
    assert [got.pop(place).value for place in (0, 3, 7)] == [1, 1, 1]
    assert all(math.isnan(score.value) for score in got.values())
    causes = ["timed out after 2 s", "timed out", "exit status 3", "Killed", "KeyError: 'unit'"]
    for score, cause in zip(got.values(), causes, strict=True):
        assert cause in score.error
    assert [score.metrics["reward/timed_out"] for score in got.values()] == [1, 1, 0, 0, 0]


def test_a_users_pattern_has_the_time_limit_too():
    (slow,) = scores("format", ["a" * 60], {"pattern": "(a+)+b"}, timeout=0.3)
    assert "timed out" in slow.error


def test_calls_that_wait_run_side_by_side(tmp_path):
    def meet(solution_str, **_):
        (tmp_path / solution_str).touch()
        while len(os.listdir(tmp_path)) < 3:
            time.sleep(0.01)
        return os.getpid()

    pids = {int(score.value) for score in scores(meet, "abcdef", workers=3, timeout=120)}
    assert len(pids) == 3
    assert all(map(ended, pids))


def test_a_helper_lives_on_and_imports_no_torch(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, sys\n"
        "from rlfuse.rewards import numeric\n"
        "def pid(**_): return {'score': os.getpid(), 'torch': 'torch' in sys.modules}\n"
    )
    with closing(Reward(f"{tmp_path}/mine.py:pid")) as reward:
        with ThreadPoolExecutor(1) as threads:  # the helper outlives the thread that started it
            (first,) = threads.submit(reward.score, [(TASK, "")]).result(240)
        assert first.metrics["reward/part/pid/torch"] == 0
        assert reward(TASK, "") == first.value != os.getpid()


def test_a_function_may_use_the_rest_of_the_package():
    def clip(**_):
        from rlfuse import PPO

        return float(callable(PPO))

    assert scores(clip, [""])[0].value == 1


def test_threads_share_a_reward_and_get_their_own_scores():
    offset = 0.5
    reward = Reward(lambda solution_str, **_: int(solution_str) + offset)
    with closing(reward), ThreadPoolExecutor(8) as threads:
        got = threads.map(lambda n: reward(TASK, str(n)), range(100), timeout=240)
        assert list(got) == [n + offset for n in range(100)]


def test_quick_built_ins_start_no_process(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    assert scores("numeric", ["1"], parts={"format": 1, "gsm8k": 1})[0].value == 2


def test_a_function_that_loads_nowhere_fails_every_answer_with_the_cause(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import os\nassert os.getpid() == {os.getpid()}, 'no room'\ndef score(**_): return 1\n"
    )
    assert all("no room" in score.error for score in scores(f"{tmp_path}/mine.py:score", "abc"))


def test_where_only_one_copy_loads_it_does_all_the_work(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, time\n"
        f"if os.getpid() != {os.getpid()}: os.mkdir(__file__ + '.lock')\n"
        "def score(**_): time.sleep(0.4); return 1\n"
    )
    got = scores(f"{tmp_path}/mine.py:score", "abcd", workers=2)
    assert [score.value for score in got] == [1] * 4


def test_a_helper_that_is_still_loading_at_the_end_goes_quietly(tmp_path, capfd):
    (tmp_path / "mine.py").write_text(
        "import os, time\n"
        "def wait_for(name):\n"
        "    while not os.path.exists(__file__ + name): time.sleep(0.01)\n"
        f"if os.getpid() != {os.getpid()}:\n"
        "    try: os.mkdir(__file__ + '.first')\n"
        "    except FileExistsError: os.mkdir(__file__ + '.second'); wait_for('.closed')\n"
        "def score(**_): wait_for('.second'); return 1\n"
    )
    reward = Reward(f"{tmp_path}/mine.py:score", config=RewardSection(workers=2))
    assert [score.value for score in reward.score([(TASK, "a"), (TASK, "b")])] == [1, 1]
    threading.Timer(0.2, (tmp_path / "mine.py.closed").touch).start()
    reward.close()
    assert capfd.readouterr().err == ""


def test_a_function_that_cannot_be_pickled_is_explained():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="can't be sent to another process"):
        Reward(lambda **_: lock.locked())


PARENT = """
import importlib.util, os, subprocess, sys
sys.modules["rlfuse"] = importlib.util.module_from_spec(importlib.util.find_spec("rlfuse"))
from rlfuse.rewards._caller import Caller
from rlfuse.rewards._custom import make_part

def spin(solution_str, **_):
    child = subprocess.Popen(["sleep", "600"])
    with open(solution_str, "w") as file:
        print(os.getpid(), child.pid, file=file)
    return 9**9 ** int("99")

arguments = dict(data_source="", solution_str=sys.argv[1], ground_truth="", extra_info={})
Caller([make_part(spin, {}, isolate=True)], 1).run(0, [arguments], 600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a call must let go of the GIL")
def test_a_spinning_helper_and_its_child_end_with_a_killed_parent(tmp_path):
    path = tmp_path / "pids"
    with subprocess.Popen([sys.executable, "-c", PARENT, path]) as parent:
        try:
            eventually(lambda: path.exists() and path.read_text().endswith("\n"))
            time.sleep(0.2)
        finally:
            parent.kill()
    pids = list(map(int, path.read_text().split()))
    try:
        eventually(lambda: all(map(ended, pids)))
    finally:
        for pid in pids:
            if not ended(pid):
                os.kill(pid, signal.SIGKILL)
