"""Write one-step word problems as Calc-X rows: `python problems.py FOLDER`."""

import json
import operator
import random
import sys
from itertools import cycle, islice
from pathlib import Path

STORIES = {
    operator.add: "{name} has {a} {things} and finds {b} more. How many now?",
    operator.sub: "{name} had {a} {things} but lost {b}. How many are left?",
    operator.mul: "{name} buys {a} {things} at ${b} each. What is the cost?",
    operator.floordiv: "{name} splits {a} {things} among {b} friends. What is one share?",
}
NAMES = ["Tom", "Anna", "Ben", "Mary", "Sam", "Lily", "Jack", "Emma"]
THINGS = ["pens", "cards", "coins", "books", "apples", "stamps", "shells", "beads"]
SIZES = {"train": 400, "val": 100}


def problems():
    """No two rows share their numbers. As `b` always divides `a`, only words tell what to do."""
    rng = random.Random(0)
    pairs = [(a, b) for b in range(12, 50) for a in range(11 * b, 1000, b)]
    rng.shuffle(pairs)
    for (a, b), (solve, story) in zip(pairs, cycle(STORIES.items())):
        question = story.format(a=a, b=b, name=rng.choice(NAMES), things=rng.choice(THINGS))
        yield {"question": question, "result": str(solve(a, b))}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = problems()
    for split, size in SIZES.items():
        lines = [json.dumps(row) + "\n" for row in islice(rows, size)]
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
