import pytest
from rlfuse.train._plan import Plan, hold_out

from rlfuse.data import read_tasks
from rlfuse.rollout._records import Sampling

TASKS = list(read_tasks({"prompt": "?", "answer": n} for n in range(10)))


def requests(seed):
    sampling = Sampling(max_new_tokens=1)
    plan = Plan(
        train=TASKS, val=[], steps=5, prompts_per_step=4, group_size=2, sampling=sampling, seed=seed
    )
    return [request for step in range(1, 6) for request in plan.requests(step)]


def test_each_epoch_takes_every_task_once_in_a_new_order():
    answers = [request.task.answer for request in requests(0)]
    assert sorted(answers[:10]) == sorted(answers[10:]) == [task.answer for task in TASKS]
    assert answers[:10] != answers[10:]


def test_the_seed_decides_everything_and_no_two_groups_share_random_numbers():
    assert requests(0) == requests(0)
    assert [r.task for r in requests(0)] != [r.task for r in requests(1)]
    assert len({request.seed for request in requests(0) + requests(1)}) == 40


@pytest.mark.parametrize(("size", "expected"), [(None, 2), (7, 7)])
def test_held_out_tasks_are_not_trained_on(size, expected):
    train, val = hold_out(TASKS, size)
    assert len(val) == expected
    assert sorted(task.answer for task in train + val) == [task.answer for task in TASKS]


def test_holding_out_everything_is_an_error():
    with pytest.raises(ValueError, match="leaves none to train on"):
        hold_out(TASKS, 10)
