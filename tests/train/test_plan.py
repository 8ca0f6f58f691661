import math

import pytest

from rlfuse.data import read_tasks
from rlfuse.rollout._records import Group, Sampling, Segment, Trajectory
from rlfuse.train._plan import TaskPlan

TASKS = list(read_tasks({"prompt": "?", "answer": n} for n in range(10)))
SEGMENT = Segment(tokens=(1, 2), sampled=(False, True), logprobs=(0, 0), rewards=(0, 1))


def plan(seed=0, **options):
    sizes = {"prompts_per_step": 4, "group_size": 2, "sampling": Sampling(max_new_tokens=9)}
    return TaskPlan(train=TASKS, val=TASKS[:3], seed=seed, **sizes, **options)


class Rollout:
    """The first answer earns 0. The second earns `reward(task's number)`, and may be cut off."""

    def __init__(self, reward=lambda n: 1, truncated=False, error=None):
        self.requests, self._reward, self._truncated, self._error = [], reward, truncated, error

    def __call__(self, requests):
        self.requests += requests
        return [Group(task=r.task, trajectories=self._answers(r.task)) for r in requests]

    def _answers(self, task):
        common = {"segments": (SEGMENT,), "text": "", "error": self._error}
        return (
            Trajectory(reward=math.nan if self._error else 0, truncated=False, **common),
            Trajectory(reward=self._reward(int(task.answer)), truncated=self._truncated, **common),
        )


def requests(seed):
    rollout, tasks = Rollout(), plan(seed)
    for _ in range(5):
        tasks.collect(rollout)
    return rollout.requests


def test_each_epoch_takes_every_task_once_in_a_new_order():
    answers = [request.task.answer for request in requests(0)]
    assert sorted(answers[:10]) == sorted(answers[10:]) == [task.answer for task in TASKS]
    assert answers[:10] != answers[10:]


def test_without_shuffling_each_epoch_has_the_files_order():
    rollout, tasks = Rollout(), plan(shuffle=False)
    for _ in range(3):
        tasks.collect(rollout)
    assert [request.task for request in rollout.requests] == [*TASKS, *TASKS[:2]]


def test_the_seed_decides_everything_and_no_two_groups_share_random_numbers():
    validation = Rollout()
    plan().validate(validation, samples=2)
    assert requests(0) == requests(0)
    assert [r.task for r in requests(0)] != [r.task for r in requests(1)]
    assert len({request.seed for request in requests(0) + requests(1) + validation.requests}) == 43


def test_dynamic_sampling_fills_the_batch_and_reports_on_all_it_sampled():
    rollout = Rollout(lambda n: n % 2)
    groups, summary = plan(rounds=8).collect(rollout)
    odd = [r.task for r in rollout.requests if int(r.task.answer) % 2]
    assert [group.task for group in groups] == odd[:4]
    assert summary.metrics["sampling/rounds"] == len(rollout.requests) / 4 > 1
    assert summary.reward == len(odd) / len(rollout.requests) / 2


def test_dynamic_sampling_gives_up():
    _, summary = plan(rounds=3).collect(Rollout(lambda n: 0))
    assert (summary.metrics["sampling/rounds"], summary.metrics["sampling/groups"]) == (3, 0)


@pytest.mark.parametrize(
    ("truncated", "reward", "placed", "mean"),
    [("score", 1, [(0, 1)], 0.5), ("zero", 0, [()], 0), ("drop", math.nan, [], 0.5)],
)
def test_answers_that_hit_the_limit(truncated, reward, placed, mean):
    groups, summary = plan(truncated=truncated).collect(Rollout(truncated=True))
    whole, cut = groups[0].trajectories
    assert whole.segments == (SEGMENT,)
    assert cut.reward == pytest.approx(reward, nan_ok=True)
    assert [segment.rewards for segment in cut.segments] == placed
    assert (summary.reward, summary.metrics["answer/truncated"]) == (mean, 0.5)
    assert "rollout.max_new_tokens=9" in summary.notes[0]


def test_missing_rewards_are_counted_and_all_missing_gives_the_first_error():
    _, summary = plan().collect(Rollout(error="timed out"))
    assert (summary.reward, summary.metrics["reward/missing"]) == (1, 4)
    assert "timed out" in summary.notes[0]
    with pytest.raises(ValueError, match=r"every reward .* missing.* row \d+: timed out"):
        plan().collect(Rollout(lambda n: math.nan, error="timed out"))


def test_with_retries_a_batch_that_failed_whole_is_counted_and_followed_by_another():
    rollouts = iter([Rollout(lambda n: math.nan, error="no server"), Rollout()] * 2)
    tasks = plan(retries=2)
    _, summary = tasks.collect(lambda requests: next(rollouts)(requests))
    assert (summary.reward, summary.metrics["answer/errors"], tasks.position) == (0.5, 8, 8)
    assert tasks.validate(lambda requests: next(rollouts)(requests)).reward == 0.5
