"""Environments for OpenEnv's own server."""

import random
import time

from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Guess(Action):
    number: int


class Range(Action):
    number: int
    confident: bool


class Hint(Observation):
    hint: str
    guesses: int = 0


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, secret=None, greeting="Guess"):
        self.secret, self.guesses = secret or random.Random(seed).randrange(100, 10**6), 0
        return Hint(hint=greeting)

    def step(self, action):
        self.guesses += 1
        if action.number == 0:
            raise RuntimeError("the game is broken")
        if action.number < 0:
            time.sleep(-action.number)
        if action.number == self.secret:
            return Hint(hint="Right", guesses=self.guesses, reward=self.secret, done=True)
        return Hint(hint=f"Not {self.secret}", guesses=self.guesses)

    @property
    def state(self):
        return State(step_count=self.guesses)


class Till(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        self.total, tools = 0, FastMCP("till")

        @tools.tool
        def pay(coins: int) -> str:
            """Pays coins in."""
            self.total += coins
            return f"{self.total} so far"

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    async def step_async(self, action, **_):
        before = self.total
        observation = await super().step_async(action)
        observation.reward, observation.done = self.total - before, self.total >= 10
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


def guessing(sessions=1, action=Guess):
    return create_fastapi_app(Guessing, action, Hint, max_concurrent_envs=sessions)


def till():
    return create_fastapi_app(Till, CallToolAction, CallToolObservation, max_concurrent_envs=2)
