"""Hand the store's queue to the workers, and replace those that are lost."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio

from rlfuse.agents._agent import Assignment, Outcome
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._records import Rollout
from rlfuse.agents._store import Store, pauses
from rlfuse.agents._worker import Worker, WorkerLost

_START_SECONDS = 600
_STOP_SECONDS = 60
_CHECK_SECONDS = 0.25


@dataclass(kw_only=True)
class Dispatcher:
    store: Store
    proxy: Proxy
    agent: bytes
    make_worker: Callable[[], Worker]
    n_workers: int
    concurrency: int
    _workers: list[Worker] = field(default_factory=list)
    _polling: asyncio.Lock = field(default_factory=asyncio.Lock)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once every worker has loaded the agent."""
        try:
            await _together(self._add_worker() for _ in range(self.n_workers))
            task = asyncio.create_task(self._dispatch())
            try:
                yield
            finally:
                await _cancel([task])
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(worker.close() for worker in self._workers))
            self.store._breakdown = None

    async def _dispatch(self) -> None:
        try:
            await _together([self._keep_busy(worker) for worker in self._workers])
        except Exception as error:  # the algorithm would wait for ever
            self.store._breakdown = error

    async def _add_worker(self) -> Worker:
        self._workers.append(worker := self.make_worker())
        try:
            await asyncio.wait_for(worker.start(self.agent, sys.path), _START_SECONDS)
        except (TimeoutError, WorkerLost) as error:
            cause = str(error) or f"it took over {_START_SECONDS} s"
            raise RuntimeError(f"a worker couldn't start: {cause}") from error
        return worker

    async def _keep_busy(self, worker: Worker) -> None:
        while True:
            with suppress(WorkerLost):
                await _together(self._take_attempts(worker) for _ in range(self.concurrency))
            await worker.close()
            self._workers.remove(worker)
            worker = await self._add_worker()

    async def _take_attempts(self, worker: Worker) -> None:
        while True:
            rollout = await self._next()
            assert rollout.attempt is not None
            assignment = self.proxy._assignment(rollout, await self.store.get_resources(rollout))
            try:
                outcome = await self._run(worker, assignment)
            except (WorkerLost, asyncio.CancelledError) as error:
                cause = f"was lost: {error}" if isinstance(error, WorkerLost) else "was shut down"
                self.store._conclude(rollout.attempt, None, f"its worker {cause}", blameless=True)
                raise
            self.store._conclude(rollout.attempt, outcome.reward, outcome.error)

    async def _next(self) -> Rollout:
        async with self._polling:
            pause = pauses()
            while (rollout := self.store._begin_next()) is None:
                await asyncio.sleep(next(pause))
            return rollout

    async def _run(self, worker: Worker, assignment: Assignment) -> Outcome:
        """The store decides when an attempt is over: by a time limit, or a cancellation."""
        running = asyncio.create_task(worker.run(assignment))
        try:
            while not (await asyncio.wait([running], timeout=_CHECK_SECONDS))[0]:
                if assignment.attempt_id not in self.store._active_attempts().values():
                    await asyncio.wait_for(worker.stop(assignment.attempt_id), _STOP_SECONDS)
            return running.result()
        except TimeoutError:
            raise WorkerLost(f"it didn't answer for {_STOP_SECONDS} s") from None
        finally:
            if not running.done():
                await _cancel([running])


async def _together(jobs: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run them at once. The first error ends them all, and is raised as it is."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    with anyio.CancelScope(shield=True):
        await asyncio.gather(*tasks, return_exceptions=True)
