"""Hand the store's queue to the workers, and replace those that are lost."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio

from rlfuse.agents._agent import Assignment, Outcome
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._records import Rollout
from rlfuse.agents._store import Store, pauses
from rlfuse.agents._worker_handle import Launch, WorkerHandle, WorkerLost

_STOP_SECONDS = 60
_CHECK_SECONDS = 0.25


@dataclass(kw_only=True)
class Dispatcher:
    store: Store
    proxy: Proxy
    agent: bytes
    launch: Launch
    n_workers: int
    concurrency: int
    _workers: list[WorkerHandle] = field(default_factory=list)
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

    async def _add_worker(self) -> WorkerHandle:
        self._workers.append(worker := WorkerHandle())
        await worker.start(self.launch, self.agent, self.proxy)
        return worker

    async def _keep_busy(self, worker: WorkerHandle) -> None:
        while True:
            with suppress(WorkerLost):
                await _together(self._take_attempts(worker) for _ in range(self.concurrency))
            await worker.close()
            self._workers.remove(worker)
            worker = await self._add_worker()

    async def _take_attempts(self, worker: WorkerHandle) -> None:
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

    async def _run(self, worker: WorkerHandle, assignment: Assignment) -> Outcome:
        """The store decides when an attempt is over: by a time limit, or a cancellation."""
        outcome, patience = worker.run(assignment), None
        while not (await asyncio.wait([outcome], timeout=_CHECK_SECONDS))[0]:
            if patience is None:
                if assignment.attempt_id not in self.store._active_attempts().values():
                    worker.stop(assignment.attempt_id)
                    patience = time.monotonic() + _STOP_SECONDS
            elif time.monotonic() > patience:
                raise WorkerLost(f"it didn't answer for {_STOP_SECONDS} s")
        return outcome.result()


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
