"""Check before training that a built-in reward can read its keywords and every right answer."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from rlfuse.data import Task, ground_truth
from rlfuse.rewards import Arguments, Caller, Part, format, good_accuracy, parse_number

_BATCH = 256
_REMEMBERED = 50_000
_SHOWN = 5


def check_keywords(caller: Caller, index: int) -> None:
    (outcome,) = caller.run(index, [_probe("1")])
    if outcome.error is not None:
        raise ValueError(f"reward {caller.parts[index].name} {outcome.error}")


def check_answers(caller: Caller, index: int, splits: Sequence[Sequence[Task]]) -> None:
    part = caller.parts[index]
    if part.built_in is format:
        return
    if failures := list(islice(_failures(caller, index, splits), _SHOWN + 1)):
        more = ["..."] if len(failures) > _SHOWN else []
        advice = "Correct such rows, or give them no reward with reward.check_answers=false"
        raise ValueError("\n".join([*failures[:_SHOWN], *more, advice]))


def _failures(caller: Caller, index: int, splits: Sequence[Sequence[Task]]) -> Iterator[str]:
    part = caller.parts[index]
    tasks = _doubtful(part, chain(*splits))
    while batch := list(islice(tasks, _BATCH)):
        outcomes = caller.run(index, [_probe(ground_truth(task)) for task in batch])
        for task, outcome in zip(batch, outcomes, strict=True):
            if outcome.error is not None:
                yield f"{task.origin}: reward {part.name} {outcome.error}"


def _doubtful(part: Part, tasks: Iterator[Task]) -> Iterator[Task]:
    """Skip the answers already seen, and plain numbers where math-verify would take long."""
    seen: set[str] = set()
    for task in tasks:
        if not task.answer:
            raise ValueError(
                f"{task.origin}: no answer for reward {part.name} to compare with. Name the "
                f"column with data.answer_key (the row has {list(task.extra)}), or set "
                "reward.name=file.py:function"
            )
        if task.answer in seen:
            continue
        if len(seen) < _REMEMBERED and len(task.answer) < 100:
            seen.add(task.answer)
        if part.built_in is not good_accuracy or parse_number(task.answer) is None:
            yield task


def _probe(gold: Any) -> Arguments:
    return Arguments(data_source="", solution_str="", ground_truth=gold, extra_info={})
