import os
from contextlib import closing
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import ray
from ray import cluster_resources

from rlfuse.config import RewardSection
from rlfuse.data import Task
from rlfuse.rewards._custom import uses_ray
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


class Beam:
    ray = 2

    @staticmethod
    def __call__(**_):
        return Beam.ray


def names_an_attribute(extra_info, **_):
    """This module has a global `ray` too."""
    while extra_info["beam"].ray:
        pass


def names_a_variable(**_):
    from sympy import Ray as ray

    return {"ray": ray}


def imports_a_part_of_it(**_):
    from ray.util import list_named_actors

    return list_named_actors()


def through_a_module(**_):
    return _ELSEWHERE.ray.is_initialized()


_ELSEWHERE = ModuleType("elsewhere")
_ELSEWHERE.ray = ray


def test_only_ray_itself_counts():
    assert not any(map(uses_ray, [Beam(), names_an_attribute, names_a_variable]))
    assert all(map(uses_ray, [imports_a_part_of_it, through_a_module, lambda **_: ray.get]))


def test_an_attribute_named_ray_keeps_the_time_limit(monkeypatch):
    monkeypatch.setattr("rlfuse.rollout._reward.OWN_TIMEOUT", 0.2)
    reward = Reward(names_an_attribute)
    assert reward._parts[0].isolated  # or the call below would never return
    with closing(reward), pytest.raises(ValueError, match="timed out"):
        reward(Task(prompt=(), extra={"beam": SimpleNamespace(ray=True)}), "")
