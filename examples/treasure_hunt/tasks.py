"""Write treasure hunts of three notes: `python tasks.py FOLDER`. Held-out ones have other rooms."""

import json
import random
import sys
from pathlib import Path

PROMPT = [{"role": "system", "content": "Follow each note. Reply with one word: the room."}]
ROOMS = {
    "train": "kitchen garden attic cellar library garage hall office barn tower shed pantry "
    "bedroom chapel gym lobby",
    "val": "basement studio lounge workshop bathroom stable closet gallery nursery cabin",
}
SIZES = {"train": 100, "val": 32}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for split, size in SIZES.items():
        hunts = [rng.sample(ROOMS[split].split(), 6) for _ in range(size)]
        lines = [json.dumps({"prompt": PROMPT, "reset": {"rooms": one}}) + "\n" for one in hunts]
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
