"""A process that runs one attempt at a time.

Only a process can be stopped whatever it is doing, and crash without harm to its neighbours. It is
forked, so the agent's imports cost time and memory once per worker.
"""

import asyncio
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from rlfuse.agents._agent import AgentRunner, Assignment, Outcome
from rlfuse.agents._command import describe_exit
from rlfuse.rollout import kill_tree

_CHECK_SECONDS = 0.25


class Slot:
    def __init__(self, agent: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(agent, theirs, os.getpid()))
        self._process.start()
        self._leader = psutil.Process(self._process.pid)
        theirs.close()

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    async def run(self, assignment: Assignment) -> Outcome:
        try:
            self._pipe.send(assignment)
            await self._answered()
            outcome: Outcome = self._pipe.recv()
        except (EOFError, OSError):
            self.kill()
            return Outcome(
                error=f"the agent's process {describe_exit(self._process.exitcode or 0)}"
            )
        return outcome

    def kill(self) -> None:
        kill_tree(self._leader)
        self._process.join(10)

    def close(self) -> None:
        self.kill()
        self._pipe.close()

    async def _answered(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe, readable.set)
        try:
            while not readable.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_SECONDS):
                        await readable.wait()
                # The agent's own forks may hold the pipe open.
                if not readable.is_set() and not self.alive:
                    raise EOFError
        finally:
            loop.remove_reader(self._pipe)


def _serve(agent: Any, pipe: Connection, parent: int) -> None:
    os.setsid()
    gc.freeze()  # the parent's objects are neither copied by a collection nor finalised here
    for number in (signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE):
        signal.signal(number, signal.SIG_DFL)  # Ray's handlers would speak for the worker
    _reseed()
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    runner = AgentRunner(agent)
    while True:
        outcome = runner.run(pipe.recv())
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        pipe.send(outcome)


def _reseed() -> None:
    """Python reseeds its own generator in a fork. The others would repeat in every slot."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(random.getrandbits(63))


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(2 * _CHECK_SECONDS)
    kill_tree(psutil.Process())
