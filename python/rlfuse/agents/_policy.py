"""The policy's end of a training run: a rollout worker that answers the proxy's calls.

The store and the proxy are in the driver, so the worker connects to it, sends its requests, and
samples what it is asked to until the groups come back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client
from typing import Any

from rlfuse.agents._engine import Call, ChatEngine, ChatFormat
from rlfuse.agents._link import Address
from rlfuse.rollout import Group, Request, Sampler, SamplingWorker


@dataclass(frozen=True)
class Calls:
    calls: Sequence[Call]


class PolicyWorker(SamplingWorker):
    def __init__(self, sampler: Sampler, *, driver: Address, chat_format: ChatFormat) -> None:
        super().__init__(sampler)
        self._engine = ChatEngine(sampler, chat_format)
        self._driver = driver

    def rollout(self, requests: Sequence[Request]) -> list[Group]:
        with self._connect() as connection:
            connection.send(requests)
            while isinstance(message := connection.recv(), Calls):
                connection.send(self._engine.answer(message.calls))
        if isinstance(message, str):
            raise ValueError(message)
        return [
            Group(task=request.task, trajectories=trajectories)
            for request, trajectories in zip(requests, message, strict=True)
        ]

    def _connect(self) -> Any:
        driver = self._driver
        try:
            return Client((driver.host, driver.port), authkey=driver.secret)
        except OSError as error:
            raise ValueError(
                f"a rollout worker can't reach the driver at {driver.host}: {error}. On several "
                "nodes, give the Trainer a Proxy with the driver's IPv4 address and an api_key"
            ) from None
