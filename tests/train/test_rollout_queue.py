"""Sampling ahead of the learner, with stand-ins whose weights are their step's number."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rlfuse.train._loop import RolloutQueue


class Worker:
    def __init__(self):
        self.sampled = threading.Semaphore(0)

    def load_weights(self, weights):
        if weights == "broken":
            raise ValueError("no such weights")
        self.weights = weights

    def rollout(self, requests):
        self.sampled.release()
        return [self.weights]


class Plan:
    position = 0

    def collect(self, rollout):
        self.position += 1
        return rollout([None]), None

    def validate(self, rollout):
        return rollout([None])

    def state_dict(self):
        return {"position": self.position}


def job(staleness):
    return SimpleNamespace(
        plan=Plan(),
        layout=SimpleNamespace(max_staleness=staleness),
        config=SimpleNamespace(train=SimpleNamespace(steps=6)),
    )


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_no_batch_is_staler_than_the_bound_and_none_is_sampled_in_vain(staleness):
    run = job(staleness)
    with ThreadPoolExecutor(1) as background:
        queue = RolloutQueue(run, Worker(), 0, background)
        queue.publish(0, 0)
        for step in range(1, 7):
            batch = queue.take(step)
            assert batch.experience == [batch.sampled_after] == [max(step - 1 - staleness, 0)]
            assert batch.plan_state == {"position": step}
            queue.publish(step, step)
            assert queue.validate() == [step]
    assert run.plan.position == 6


def test_the_next_batch_is_sampled_while_the_loop_is_elsewhere():
    worker = Worker()
    with ThreadPoolExecutor(1) as background:
        queue = RolloutQueue(job(1), worker, 0, background)
        queue.publish(0, 0)
        queue.take(1)
        assert all(worker.sampled.acquire(timeout=60) for _ in range(2))


def test_weights_that_failed_to_load_are_not_passed_over():
    with ThreadPoolExecutor(1) as background:
        queue = RolloutQueue(job(1), Worker(), 0, background)
        queue.publish(0, 0)
        queue.take(1)
        queue.publish("broken", 1)
        queue.take(2)
        with pytest.raises(ValueError, match="no such weights"):
            queue.take(3)
