"""One episode, from its first messages to its trajectory."""

import copy
import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlfuse._user_code import describe_error
from rlfuse.config import EpisodeSection
from rlfuse.rollout._chat import Chat, Message
from rlfuse.rollout._episodes._placement import place_rewards
from rlfuse.rollout._episodes._scheduler import NextTurn, Script
from rlfuse.rollout._episodes._threads import within
from rlfuse.rollout._episodes._world import EpisodeError, Response, Session, World, as_reward
from rlfuse.rollout._prompts import Prompter
from rlfuse.rollout._records import Completion, Prompt, Request, Segment, Support, Trajectory
from rlfuse.rollout._reward import Score

_LIMITS = ("turn", "token", "time")


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What a worker's episodes share."""

    config: EpisodeSection
    world: World
    chat: Chat
    prompter: Prompter
    decode: Callable[[Completion], str]
    turn_reward: Callable[..., Any] | None


@dataclass(kw_only=True)
class _Turn:
    given: Sequence[int]  # the tokens since the turn before
    completion: Completion
    message: int  # its place among the messages
    reward: float = 0.0
    action: str | None = None


class Episode:
    def __init__(self, stage: Stage, request: Request, index: int) -> None:
        self._stage, self._config = stage, stage.config
        self._request, self._index = request, index
        self._messages: list[Message] = []
        self._turns: list[_Turn] = []
        self._counts: dict[str, float] = defaultdict(float)
        self._limit: str | None = None
        self.task = request.task
        self.answer = ""
        self.error: str | None = None

    def script(self) -> Script:
        session = self._stage.world.session()
        try:
            yield from self._play(session)
        except Exception as error:
            self.error = str(error) if isinstance(error, EpisodeError) else describe_error(error)
        with suppress(Exception):  # what was played still counts
            yield session.close

    def _play(self, session: Session) -> Script:
        chat = self._stage.chat
        deadline = time.monotonic() + (self._config.max_seconds or math.inf)
        # A group's episodes are compared with one another, so they meet the same world.
        seed = _derive(self._request.seed, "world") % 2**31
        own = self._stage.prompter.messages(self.task)
        self._add((yield partial(session.begin, self.task, own, seed)))
        tokens: tuple[int, ...] = ()
        given = chat.prompt(self._messages)
        while turn := self._next_turn((*tokens, *given), deadline):
            completion = yield turn
            tokens = (*turn.prompt.tokens, *completion.tokens)
            history = list(self._messages)
            self._turns.append(_Turn(given=given, completion=completion, message=len(history)))
            self.answer = self._stage.decode(completion)
            self._messages.append({"role": "assistant", "content": self.answer})

            response = yield partial(session.respond, self.answer)
            replies = self._record(response)
            if self._stage.turn_reward:
                self._turns[-1].reward = yield partial(self._own_reward, response)
            if response.done:
                return
            given = chat.after_turn(history, completion.tokens, replies)

    def _next_turn(self, tokens: tuple[int, ...], deadline: float) -> NextTurn | None:
        sampling, limit = self._request.sampling, self._config.max_tokens
        room = limit - len(tokens) if limit else sampling.max_new_tokens
        if room < 1 and not self._turns:
            raise EpisodeError(
                f"the first {len(tokens)} tokens leave no room in episode.max_tokens={limit}"
            )
        late = bool(self._turns) and time.monotonic() > deadline
        reached = (len(self._turns) == self._config.max_turns, room < 1, late)
        if any(reached):
            self._limit = _LIMITS[reached.index(True)]
            return None
        if room < sampling.max_new_tokens:
            # A power of two, or each episode near its limit would need a batch of its own.
            sampling = replace(sampling, max_new_tokens=1 << room.bit_length() - 1)
        seed = _derive(self._request.seed, self._index, len(self._turns))
        return NextTurn(Prompt(tokens, 1, seed), sampling)

    def _record(self, response: Response) -> list[Message]:
        self._turns[-1].reward, self._turns[-1].action = response.reward, response.action
        if response.answer is not None:
            self.answer = response.answer
        for name, count in response.counts.items():
            self._counts[name] += count
        return self._add(response.messages)

    def _add(self, messages: Sequence[Message]) -> list[Message]:
        plain = self._stage.chat.as_plain_text
        added: list[Message] = [{**one, "content": plain(one["content"])} for one in messages]
        self._messages += added
        return added

    def _own_reward(self, response: Response) -> float:
        assert self._stage.turn_reward is not None
        call = partial(
            self._stage.turn_reward,
            task=self.task,
            messages=copy.deepcopy(self._messages),
            reward=response.reward,
            done=response.done,
        )
        what = "episode.turn_reward"
        return as_reward(within(self._config.timeout, what, call), what)

    def trajectory(self, score: Score) -> Trajectory:
        """`score` is the final answer's, and is added to the last turn's reward."""
        error = self.error or score.error
        scored = error is None and math.isfinite(score.value)
        rewards = [turn.reward for turn in self._turns]
        if scored:
            rewards[-1] += score.value
        cut = bool(self._turns) and self._turns[-1].completion.truncated
        return Trajectory(
            segments=(self._segment(rewards),) if scored else (),
            text=self.answer,
            reward=math.fsum(rewards) if scored else math.nan,
            truncated=scored and (self._limit is not None or cut),
            error=error,
            metrics={
                **score.metrics,
                **self._counts,
                **{f"episode/{name}_limit": float(name == self._limit) for name in _LIMITS},
                "episode/turns": len(self._turns),
            },
            transcript=self._transcript(rewards),
        )

    def _segment(self, rewards: Sequence[float]) -> Segment:
        tokens: list[int] = []
        sampled: list[bool] = []
        logprobs: list[float] = []
        stretches: list[tuple[int, Support | None]] = []
        for turn in self._turns:
            tokens += [*turn.given, *turn.completion.tokens]
            sampled += [False] * len(turn.given) + [True] * len(turn.completion.tokens)
            logprobs += [0.0] * len(turn.given) + turn.completion.logprobs
            stretches.append((len(turn.given), None))
            stretches.append((len(turn.completion.tokens), turn.completion.support))
        lengths = [len(turn.completion.tokens) for turn in self._turns]
        placed = iter(
            place_rewards(rewards, lengths, self._config.placement, self._config.discount)
        )
        return Segment(
            tokens=tuple(tokens),
            sampled=tuple(sampled),
            logprobs=tuple(logprobs),
            rewards=tuple(next(placed) if live else 0.0 for live in sampled),
            support=Support.join(stretches),
        )

    def _transcript(self, rewards: Sequence[float]) -> tuple[Mapping[str, Any], ...]:
        messages = [dict(message) for message in self._messages]
        for turn, reward in zip(self._turns, rewards, strict=True):
            messages[turn.message]["reward"] = reward
            if turn.action is not None:
                messages[turn.message]["action"] = turn.action
        return tuple(messages)


def _derive(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])
