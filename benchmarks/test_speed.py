"""Times every contestant, after checking that it computes what rlfuse does.

Each runs once as its own test. The other laps run when its work's last contestant is done, with all
of them taking turns, so that a change in the machine's speed favours none.
"""

import math
import time

import pytest
import torch

from works import WORKS
from works.base import ON_GPU, TINY

LAPS = 2 if TINY else 5
SHORTEST_LAP = 0.02 if ON_GPU else 0.1
CACHE_BYTES = 256 << 20


class Race:
    def __init__(self, key):
        self.key, self.work = key, WORKS[key]
        self.inputs = self.work.inputs()
        self.expected = self.work.run(next(iter(self.work.contestants)), self.inputs)
        self.entries = []

    def seconds(self, name, calls):
        if ON_GPU:
            return sum(self.gpu_seconds(name) for _ in range(calls)) / calls
        start = time.perf_counter()
        for _ in range(calls):
            self.work.run(name, self.inputs)
        return (time.perf_counter() - start) / calls

    def gpu_seconds(self, name):
        """By the GPU's own clock, after a write that clears its cache of the inputs."""
        torch.empty(CACHE_BYTES, dtype=torch.uint8, device="cuda").zero_()
        torch.cuda.synchronize()  # or the write would hide the time of the launches
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self.work.run(name, self.inputs)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def check(self, name):
        results = self.work.run(name, self.inputs)
        if name.startswith("("):
            return
        half = any(x.dtype == torch.bfloat16 for x in self.inputs.leaves)
        for ours, theirs in zip(self.expected, results, strict=True):
            if self.key == "gae":  # verl leaves numbers under the mask.
                theirs = theirs * self.inputs.mask
            error = (theirs - ours).norm(dtype=torch.float32) / ours.norm(dtype=torch.float32)
            assert error < (3e-2 if half else self.work.tolerance), f"{name} disagrees with rlfuse"

    def enter(self, name, benchmark):
        start = time.perf_counter()
        self.check(name)
        slow = not ON_GPU and time.perf_counter() - start > 1 and "compile" not in name
        calls = 1 if slow else math.ceil(SHORTEST_LAP / self.seconds(name, 1))
        benchmark.group = self.key
        benchmark.extra_info.update(title=self.work.title, contestant=name)
        benchmark.pedantic(lambda: self.work.run(name, self.inputs) and None, iterations=calls)
        if ON_GPU:  # that lap was by the wall clock
            benchmark.stats.stats.data[:] = [self.seconds(name, calls)]
        self.entries.append((name, calls, benchmark.stats.stats))

    def finish(self):
        for _ in range(LAPS - 1):
            for name, calls, stats in self.entries:
                stats.update(self.seconds(name, calls))


@pytest.fixture(scope="module")
def races():
    """The race that is being entered. Only one work's inputs are held at a time."""
    current = {}
    yield current
    for race in current.values():
        race.finish()


@pytest.mark.parametrize(
    ("key", "name"), [(key, name) for key in WORKS for name in WORKS[key].contestants]
)
def test_speed(benchmark, races, key, name):
    try:
        if key not in races:
            if races:
                races.popitem()[1].finish()
            races[key] = Race(key)
        races[key].enter(name, benchmark)
    except ImportError as error:
        pytest.skip(f"needs {error.name}")
