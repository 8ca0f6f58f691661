"""A model that the proxy serves itself, without training it."""

import asyncio
import logging
import random
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing

from rlfuse.agents._batching import CallQueue
from rlfuse.agents._engine import Call, ChatEngine, ChatFormat
from rlfuse.agents._wire import ChatAnswer, ChatRequest, Refusal
from rlfuse.rollout import Sampler


class LocalModel:
    """Loads and samples in a thread of its own."""

    def __init__(self, path: str, tool_format: str, callers: Callable[[], int]) -> None:
        self._calls = CallQueue()
        self._loaded: Future[None] = Future()
        self._loaded.set_running_or_notify_cancel()  # so that no single waiter can cancel it
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(path, tool_format, callers), daemon=True
        )
        self._thread.start()

    async def loaded(self) -> None:
        await asyncio.wrap_future(self._loaded)

    async def complete(self, request: ChatRequest) -> ChatAnswer:
        try:
            await self.loaded()
        except ValueError as error:
            raise Refusal(404, str(error)) from None
        seed = random.SystemRandom().getrandbits(64) if request.seed is None else request.seed
        return await self._calls.ask(Call(request=request, seed=seed % 2**64))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(60)

    def _run(self, path: str, tool_format: str, callers: Callable[[], int]) -> None:
        try:
            sampler, context = _load(path)
            engine = ChatEngine(sampler, ChatFormat(context=context, tool_format=tool_format))
        except Exception as error:
            cause = str(error).removeprefix("model.path: ")
            self._loaded.set_exception(ValueError(f"can't serve the model {path}: {cause}"))
            return
        self._loaded.set_result(None)
        with closing(sampler), closing(self._calls):
            while not self._closing.is_set():
                try:
                    self._calls.serve(engine.answer, callers)
                except Exception:  # its callers have been told, and later ones may fare better
                    logging.getLogger(__name__).exception("sampling from %s failed", path)


def _load(path: str) -> tuple[Sampler, int | None]:
    import torch

    from rlfuse.config import ModelSection, RolloutSection
    from rlfuse.rollout import context_length, locate_model, make_sampler

    model = ModelSection(path=locate_model(path))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return make_sampler(model, RolloutSection(), device=device), context_length(model.path)
