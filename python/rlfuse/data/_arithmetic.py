"""The built-in task: sums that a small model learns to answer within minutes on a CPU."""

from collections.abc import Iterator
from itertools import product

from rlfuse.config import ARITHMETIC
from rlfuse.data._task import Task


def arithmetic_tasks() -> Iterator[Task]:
    for a, b in product(range(2, 10), repeat=2):
        yield Task(
            prompt=({"role": "user", "content": f"What is {a} + {b}?"},),
            answer=str(a + b),
            source=ARITHMETIC,
            origin=f"{ARITHMETIC}, {a} + {b}",
        )
