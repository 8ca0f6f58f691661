"""A treasure hunt on OpenEnv's server: `python server.py --port 8000`.

A note names two rooms, and the next note lies in the right one. Finding them all is worth 1.
"""

import argparse
import random
import re

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

NOTES = [
    "Go to the {right}, not the {wrong}.",
    "Go not to the {wrong}, but the {right}.",
    "Try the {right}. The {wrong} is empty.",
    "The {wrong} is empty. Try the {right}.",
]


class Move(Action):
    room: str


class Note(Observation):
    text: str


class Hunt(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, rooms=()):
        """`rooms` has a right room and a wrong one for each note."""
        rng = random.Random(seed)
        self.rooms, self.found = list(zip(rooms[::2], rooms[1::2], strict=True)), 0
        self.notes = [rng.choice(NOTES).format(right=a, wrong=b) for a, b in self.rooms]
        return Note(text=self.notes[0])

    def step(self, action):
        right, wrong = self.rooms[self.found]
        named = re.findall(r"[a-z]+", action.room.lower())
        if right not in named or wrong in named:
            return Note(text="Nothing here.", done=True)
        self.found += 1
        done = self.found == len(self.notes)
        text = "Treasure!" if done else self.notes[self.found]
        return Note(text=text, reward=1 / len(self.notes), done=done)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    app = create_fastapi_app(Hunt, Move, Note, max_concurrent_envs=32)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, log_level="warning")
