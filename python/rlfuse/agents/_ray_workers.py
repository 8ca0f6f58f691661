"""Workers as Ray actors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlfuse.agents._agent import Assignment, Outcome
from rlfuse.agents._worker import SlotWorker, Worker, WorkerLost
from rlfuse.train._cluster import ray_cluster

_CLOSE_SECONDS = 30


@contextmanager
def ray_workers(concurrency: int, *, this_node: bool) -> Iterator[Callable[[], Worker]]:
    """Yield what makes a worker. Only `this_node` can reach a proxy on loopback."""
    with ray_cluster():
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actors = ray.remote(SlotWorker).options(
            num_cpus=0,  # agents mostly wait, and a reserved CPU could keep the learner out
            max_concurrency=2 * concurrency + 1,  # each run, its stop, and close
            enable_task_events=False,  # Ray would keep a record of every attempt
            scheduling_strategy=here if this_node else "SPREAD",
        )
        yield lambda: _Remote(actors.remote())


class _Remote:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def start(self, agent: bytes, paths: Sequence[str]) -> None:
        await _result(self._actor.start.remote(agent, paths))

    async def run(self, assignment: Assignment) -> Outcome:
        outcome: Outcome = await _result(self._actor.run.remote(assignment))
        return outcome

    async def stop(self, attempt_id: str) -> None:
        await _result(self._actor.stop.remote(attempt_id))

    async def close(self) -> None:
        try:
            with suppress(WorkerLost), anyio.move_on_after(_CLOSE_SECONDS):
                await _result(self._actor.close.remote())
        finally:
            ray.kill(self._actor)


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, ValueError):
            raise ValueError(str(error.cause)) from None  # a message for the user
        cause = error.cause if isinstance(error, RayTaskError) else error
        raise WorkerLost(f"{type(cause).__name__}: {str(cause).splitlines()[0]}") from error
