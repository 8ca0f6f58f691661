"""The driver's end of a training run: turn a rollout worker's requests into agents' rollouts."""

import asyncio
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from rlfuse._user_code import describe_error
from rlfuse.agents._batching import CallQueue
from rlfuse.agents._engine import Call
from rlfuse.agents._link import SECRET_BYTES, Address
from rlfuse.agents._policy import Calls
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._records import Rollout
from rlfuse.agents._router import TRAINING, no_policy
from rlfuse.agents._store import Store
from rlfuse.agents._tasks import AgentTask
from rlfuse.agents._wire import ChatAnswer, ChatRequest
from rlfuse.rollout import Request, Trajectory


@dataclass(frozen=True, kw_only=True)
class _Seat:
    """One rollout's place in its group."""

    request: Request
    index: int
    calls: CallQueue
    asked: Counter[int] = field(default_factory=Counter)  # calls so far, by attempt

    def next_seed(self, attempt: int) -> int:
        """The same whenever the call arrives, so a run repeats if its agent does."""
        self.asked[attempt] += 1
        return self.request.seed << 96 | self.index << 64 | attempt << 32 | self.asked[attempt]


class Sessions:
    """Serves each connection of a `PolicyWorker` in a thread of its own."""

    def __init__(self, store: Store, resources_id: str, adapter: Any) -> None:
        self._store = store
        self._resources_id = resources_id
        self._adapter = adapter
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._seats: dict[str, _Seat] = {}
        self._seating = threading.Lock()  # a rollout has its seat before its agent can call
        self._open: dict[socket.socket, threading.Thread] = {}

    @contextmanager
    def serving(self, proxy: Proxy) -> Iterator[Address]:
        running, closing = proxy._running, threading.Event()
        with proxy._listen(0) as listener:
            listener.settimeout(0.2)
            accepting = threading.Thread(target=self._accept, args=(listener, closing), daemon=True)
            accepting.start()
            running.router.policy = self._answer
            try:
                yield Address(
                    host=running.host, port=listener.getsockname()[1], secret=self._secret
                )
            finally:
                closing.set()
                accepting.join()
                for peer, thread in list(self._open.items()):
                    with suppress(OSError):
                        peer.shutdown(socket.SHUT_RDWR)
                    thread.join(60)

    async def _answer(self, rollout: Rollout, request: ChatRequest) -> ChatAnswer:
        with self._seating:
            seat = self._seats.get(rollout.rollout_id)
        if seat is None or rollout.attempt is None:
            return await no_policy(rollout, request)
        seed = seat.next_seed(rollout.attempt.sequence_id)
        return await seat.calls.ask(
            Call(request=request, seed=seed, sampling=seat.request.sampling)
        )

    def _accept(self, listener: socket.socket, closing: threading.Event) -> None:
        while not closing.is_set():
            with suppress(TimeoutError, ConnectionError):
                peer, _ = listener.accept()
                thread = threading.Thread(target=self._attend, args=(peer,), daemon=True)
                self._open[peer] = thread
                thread.start()

    def _attend(self, peer: socket.socket) -> None:
        """If the worker is lost, the loop gives its requests to another."""
        lost = (EOFError, OSError, AuthenticationError)
        with peer, Connection(peer.dup().detach()) as worker, suppress(*lost):
            deliver_challenge(worker, self._secret)
            answer_challenge(worker, self._secret)
            try:
                worker.send(asyncio.run(self._session(worker, worker.recv())))
            except Exception as error:
                worker.send(f"running the agents failed: {describe_error(error)}")
        del self._open[peer]

    async def _session(
        self, worker: Connection, requests: Sequence[Request]
    ) -> list[tuple[Trajectory, ...]]:
        calls, ids = CallQueue(), list[str]()
        try:
            for request in requests:
                for index in range(request.count):
                    ids.append(
                        await self._enqueue(_Seat(request=request, index=index, calls=calls))
                    )
            await self._relay(worker, calls, ids)
            adapted = iter([await self._adapt(one) for one in ids])
            return [tuple(next(adapted) for _ in range(request.count)) for request in requests]
        finally:
            calls.close()
            for one in ids:
                del self._seats[one]
                await self._store.cancel_rollout(one)
            self._store._release(ids)

    async def _enqueue(self, seat: _Seat) -> str:
        task = seat.request.task
        assert isinstance(task, AgentTask)
        mode = "val" if seat.request.validating else "train"
        with self._seating:
            rollout = await self._store.enqueue_rollout(
                task.input, mode, self._resources_id, metadata={TRAINING: True}
            )
            self._seats[rollout.rollout_id] = seat
        return rollout.rollout_id

    async def _relay(self, worker: Connection, calls: CallQueue, ids: Sequence[str]) -> None:
        """Have the worker answer calls until every rollout has finished."""

        def sample(batch: Sequence[Call]) -> Any:
            worker.send(Calls(batch))
            return worker.recv()

        own, pending = set(ids), list(reversed(ids))
        while pending:
            calls.serve(sample, lambda: len(own & self._store._active_attempts().keys()))
            if worker.poll():  # it never speaks unasked
                raise EOFError
            while pending and await self._store.wait_for_rollouts(
                rollout_ids=pending[-1:], timeout=0
            ):
                pending.pop()

    async def _adapt(self, rollout_id: str) -> Trajectory:
        [rollout] = await self._store.query_rollouts(rollout_ids=[rollout_id])
        spans = await self._store.query_spans(rollout_id, "latest")
        trajectory: Trajectory = self._adapter.adapt(rollout, spans)
        return trajectory
