"""Start workers as Ray actors."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlfuse.agents._link import Address
from rlfuse.agents._worker import work
from rlfuse.agents._worker_handle import Launch, WorkerLost
from rlfuse.train import NO_CORES, ray_cluster


@contextmanager
def ray_workers(*, this_node: bool) -> Iterator[Launch]:
    """Only `this_node` can reach a proxy on loopback."""

    class AgentWorker:  # sent by value, so that a worker needn't import the trainer
        def work(self, *args: Any) -> None:
            asyncio.run(work(*args))

    async def launch(driver: Address, agent: bytes, paths: Sequence[str]) -> None:
        actor: Any = actors.remote()
        try:
            await actor.work.remote(driver, agent, paths)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, ValueError):  # a message for the user; Ray's adds a traceback
                raise ValueError(str(cause)) from None
            raise WorkerLost(f"{type(cause).__name__}: {cause}".splitlines()[0]) from error
        finally:
            ray.kill(actor)

    with ray_cluster():
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actors = ray.remote(AgentWorker).options(
            **NO_CORES,  # agents mostly wait, and a reserved CPU could keep the learner out
            scheduling_strategy=here if this_node else "SPREAD",
        )
        yield launch
