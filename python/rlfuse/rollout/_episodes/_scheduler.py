"""Keep many episodes in flight, and sample their turns in batches."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from rlfuse.rollout._episodes._threads import in_background
from rlfuse.rollout._records import Prompt, Sampler, Sampling

_PATIENCE_SECONDS = 0.5  # how long a batch waits for one more episode to join it


@dataclass(frozen=True)
class NextTurn:
    prompt: Prompt
    sampling: Sampling


Script = Generator[NextTurn | Callable[[], Any], Any, None]
"""Yields a turn to get its `Completion`, or a blocking call to get its result or its error."""


class Scheduler:
    def __init__(self, sampler: Sampler, concurrency: int) -> None:
        self._sampler = sampler
        self._concurrency = concurrency
        self._calls: dict[Future[Any], Script] = {}
        self._turns: list[tuple[NextTurn, Script]] = []

    def run(self, scripts: Iterable[Script]) -> None:
        waiting = deque(scripts)
        while waiting or self._calls or self._turns:
            while waiting and len(self._calls) + len(self._turns) < self._concurrency:
                self._advance(waiting.popleft(), None)
            if not self._collect_calls():
                self._sample()

    def _collect_calls(self) -> bool:
        """Return whether any call finished in the time that the waiting turns can spare."""
        if not self._calls:
            return False
        done, _ = wait(self._calls, _PATIENCE_SECONDS, FIRST_COMPLETED)
        for future in done:
            error = future.exception()
            self._advance(self._calls.pop(future), None if error else future.result(), error)
        return bool(done)

    def _sample(self) -> None:
        batches = defaultdict(list)
        # Equal prompts then share a batch and its work, and unequal ones need little padding.
        for turn, script in sorted(self._turns, key=lambda pair: _order(pair[0].prompt)):
            batches[turn.sampling].append((turn.prompt, script))
        self._turns = []
        for sampling, batch in batches.items():
            sampled = self._sampler.sample([prompt for prompt, _ in batch], sampling)
            for (_, script), (completion,) in zip(batch, sampled, strict=True):
                self._advance(script, completion)

    def _advance(self, script: Script, value: Any, error: BaseException | None = None) -> None:
        try:
            need = script.throw(error) if error else script.send(value)
        except StopIteration:
            return
        if isinstance(need, NextTurn):
            self._turns.append((need, script))
        else:
            self._calls[in_background(need)] = script


def _order(prompt: Prompt) -> tuple[Any, ...]:
    return len(prompt.tokens), prompt.tokens, prompt.seed
