import os
from functools import partial

import pytest
from ray import cluster_resources

from rlfuse.config import RewardSection
from rlfuse.data import Task
from rlfuse.rewards._ray_use import uses_ray
from rlfuse.rollout._reward import Reward


def process(**_):
    return os.getpid()


def imports_it(**_):
    import ray

    return os.getpid() + ray.is_initialized() * 0


def through_a_helper(**_):
    return [_helper() for _ in range(2)]


def _helper():
    return cluster_resources()


class Holder:
    def __init__(self, held):
        self.held = [held]

    def __call__(self, **_):
        return self.held


def closing_over(held):
    return lambda **_: held


@pytest.mark.parametrize("wrap", [lambda f: f, Holder, closing_over, partial])
def test_ray_is_found_however_it_is_reached(wrap):
    assert uses_ray(wrap(imports_it))
    assert uses_ray(wrap(through_a_helper))
    assert not uses_ray(wrap(process))


def test_such_a_function_stays_in_the_rollout_worker():
    task = Task(prompt=())
    assert Reward(imports_it)(task, "") == os.getpid()
    assert Reward(imports_it, config=RewardSection(timeout=5))._parts[0].isolated
    assert Reward(process)._parts[0].isolated
