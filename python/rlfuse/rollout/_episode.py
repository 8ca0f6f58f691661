"""The rollout worker for tasks of several turns, in an environment or with tools."""

import copy
import hashlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlfuse import _user_code
from rlfuse.config import OPENENV, DataSection, EnvSection, EpisodeSection, ToolsSection
from rlfuse.rollout._batcher import Batcher, sample_together
from rlfuse.rollout._chat import Chat, Message, Prompter
from rlfuse.rollout._interaction import (
    EpisodeError,
    Feedback,
    Interaction,
    Session,
    as_reward,
    within,
)
from rlfuse.rollout._records import (
    Completion,
    Group,
    Instance,
    Prompt,
    Request,
    Sampler,
    Sampling,
    Segment,
    SegmentBuilder,
    Trajectory,
)
from rlfuse.rollout._replies import Reply, ReplyParser
from rlfuse.rollout._reward import Reward, Score
from rlfuse.rollout._worker import SamplingWorker, score_replies
from rlfuse.rollout.environments._actions import EnvironmentInteraction, EnvironmentProvider
from rlfuse.rollout.environments._agentgym import DIALECTS, AgentGym
from rlfuse.rollout.environments._hosted import EnvironmentHost

_LIMITS = ("turn", "token", "time")
_PATIENCE_SECONDS = 0.5  # how long a batch waits for one more episode to join it
_TICK_SECONDS = 0.005

_TurnBatcher = Batcher[tuple[Prompt, Sampling], list[Completion]]


def make_interaction(env: EnvSection, tools: ToolsSection, limits: EpisodeSection) -> Interaction:
    """The MCP SDK and OpenEnv are extras, so they are imported only here."""
    provider: EnvironmentProvider
    if not env.name:
        from rlfuse.rollout._tools import ToolInteraction

        return ToolInteraction(tools, limits)
    if env.name == OPENENV:
        from rlfuse.rollout.environments._openenv import OpenEnv

        provider = OpenEnv(env, limits)
    else:
        provider = AgentGym(env, limits) if env.name in DIALECTS else EnvironmentHost(env, limits)
    return EnvironmentInteraction(provider, env, tools, limits)


class EpisodeWorker(SamplingWorker):
    """`reward` scores final answers, on top of what the interaction gives."""

    def __init__(
        self,
        sampler: Sampler,
        interaction: Interaction,
        config: EpisodeSection,
        data: DataSection,
        reward: Reward | None,
    ) -> None:
        super().__init__(sampler)
        self._reward = reward
        self.interaction, self.config = interaction, config
        self.prompter = Prompter(sampler.tokenizer, data)
        self.turn_reward: Callable[..., Any] | None = None
        if config.turn_reward:
            self.turn_reward = _user_code.load(config.turn_reward, "turn reward")
        self.chat = Chat(
            sampler.tokenizer,
            template_kwargs=self.prompter.template_kwargs,
            **interaction.chat_options,
        )
        self.parser = ReplyParser(sampler.tokenizer, sampler.end_ids, self.chat)

    def rollout(self, requests: Sequence[Request]) -> list[Group]:
        groups = [[Episode(self, r, index) for index in range(r.count)] for r in requests]
        episodes = [episode for group in groups for episode in group]
        self._play(episodes, [one for request in requests for one in request.instances])

        scores = dict.fromkeys(episodes, Score(value=0.0))
        if self._reward and (played := [one for one in episodes if one.error is None]):
            answers = [(one.task, one.answer) for one in played]
            scores.update(zip(played, score_replies(self._reward, answers), strict=True))
        return [
            Group(
                task=r.task,
                trajectories=tuple(one.trajectory(scores[one]) for one in group),
                instances=r.instances,
            )
            for r, group in zip(requests, groups, strict=True)
        ]

    def close(self) -> None:
        self.interaction.close()
        if self._reward:
            self._reward.close()
        super().close()

    def _play(self, episodes: Sequence["Episode"], instances: Sequence[Instance]) -> None:
        """Episodes in flight have a thread each, and this one samples their turns in batches."""
        waiting = deque(episodes)
        batcher = _TurnBatcher(patience=_PATIENCE_SECONDS, tick=_TICK_SECONDS)

        def work(instance: Instance | None) -> None:
            with suppress(IndexError):  # none is left
                while not (instance and instance.unanswered):
                    waiting.popleft().play(batcher, instance)

        def working() -> int:
            return sum(thread.is_alive() for thread in threads)

        count = min(self.config.concurrency, len(episodes))
        places: Sequence[Instance | None] = instances[:count] or [None] * count
        threads = [threading.Thread(target=work, args=(one,), daemon=True) for one in places]
        with closing(batcher):
            try:
                for thread in threads:
                    thread.start()
                while working():
                    batcher.serve(partial(sample_together, self._sampler), working)
                for episode in waiting:
                    episode.error = "all of the worker's environments had stopped answering"
            finally:
                waiting.clear()


@dataclass(kw_only=True)
class Turn:
    completion: Completion
    message: int  # its place among the messages
    reward: float = 0.0
    action: str | None = None


class Episode:
    def __init__(self, worker: EpisodeWorker, request: Request, index: int) -> None:
        self._worker, self._config = worker, worker.config
        self._request, self._index = request, index
        self._messages: list[Message] = []
        self._turns: list[Turn] = []
        self._segments = SegmentBuilder()
        self._counts: dict[str, float] = defaultdict(float)
        self._limit: str | None = None
        self.task = request.task
        self.answer = Reply(text="", content="")  # the last turn, or the part that it marked
        self.error: str | None = None

    def play(self, batcher: _TurnBatcher, instance: Instance | None) -> None:
        session = self._worker.interaction.session(instance)
        try:
            self._take_turns(session, batcher)
        except EpisodeError as error:
            self.error = str(error)
        except Exception as error:
            self.error = _user_code.describe_error(error)
        with suppress(Exception):  # what was played still counts
            session.close()

    def _take_turns(self, session: Session, batcher: _TurnBatcher) -> None:
        chat = self._worker.chat
        deadline = time.monotonic() + (self._config.max_seconds or math.inf)
        # A group's episodes are compared with one another, so their environments share a seed.
        seed = _derive(self._request.seed, "world") % 2**31
        self._add(session.begin(self.task, self._worker.prompter.messages(self.task), seed))
        tokens = tuple(chat.prompt(self._messages))
        while sampling := self._next_sampling(len(tokens), deadline):
            seed = _derive(self._request.seed, self._index, len(self._turns))
            (completion,) = batcher.submit((Prompt(tokens, 1, seed), sampling)).result()
            self._segments.add(tokens, completion)
            parse = partial(self._worker.parser.parse, tokens, completion)
            self.answer = within(self._config.timeout, "tools.format", parse)
            history = list(self._messages)
            self._messages.append({"role": "assistant", "content": self.answer.text})
            self._turns.append(Turn(completion=completion, message=len(history)))

            feedback = session.respond(self.answer)
            replies = self._record(feedback)
            if feedback.done:
                return
            tokens += (*completion.tokens, *chat.after_turn(history, completion.tokens, replies))

    def _next_sampling(self, length: int, deadline: float) -> Sampling | None:
        """Return how to sample after `length` tokens, unless a limit ends the episode."""
        sampling, limit = self._request.sampling, self._config.max_tokens
        room = limit - length if limit else sampling.max_new_tokens
        if room < 1 and not self._turns:
            raise EpisodeError(
                f"the first {length} tokens leave no room in episode.max_tokens={limit}"
            )
        late = bool(self._turns) and time.monotonic() > deadline
        reached = (len(self._turns) == self._config.max_turns, room < 1, late)
        if any(reached):
            self._limit = _LIMITS[reached.index(True)]
            return None
        if room < sampling.max_new_tokens:
            # A power of two, or each episode near its limit would need a batch of its own.
            return replace(sampling, max_new_tokens=1 << room.bit_length() - 1)
        return sampling

    def _record(self, feedback: Feedback) -> list[Message]:
        turn = self._turns[-1]
        turn.reward, turn.action = feedback.reward, feedback.action
        if feedback.answer is not None:
            marked = feedback.answer
            self.answer = replace(self.answer, text=marked, content=marked, thinking_opened=False)
        for name, count in feedback.counts.items():
            self._counts[name] += count
        replies = self._add(feedback.messages)
        if self._worker.turn_reward:
            call = partial(
                self._worker.turn_reward,
                task=self.task,
                messages=copy.deepcopy(self._messages),
                reward=feedback.reward,
                done=feedback.done,
            )
            what = "episode.turn_reward"
            turn.reward = as_reward(within(self._config.timeout, what, call), what)
        return replies

    def _add(self, messages: Sequence[Message]) -> list[Message]:
        plain = self._worker.chat.as_plain_text
        added: list[Message] = [{**one, "content": plain(one["content"])} for one in messages]
        self._messages += added
        return added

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
            text=self.answer.text,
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
            reward_parts=score.parts,
        )

    def _segment(self, rewards: Sequence[float]) -> Segment:
        (segment,) = self._segments.build()
        lengths = [len(turn.completion.tokens) for turn in self._turns]
        placed = iter(
            place_rewards(rewards, lengths, self._config.placement, self._config.discount)
        )
        return replace(
            segment, rewards=tuple(next(placed) if live else 0.0 for live in segment.sampled)
        )

    def _transcript(self, rewards: Sequence[float]) -> tuple[Mapping[str, Any], ...]:
        messages = [dict(message) for message in self._messages]
        for turn, reward in zip(self._turns, rewards, strict=True):
            messages[turn.message]["reward"] = reward
            if turn.action is not None:
                messages[turn.message]["action"] = turn.action
        return tuple(messages)


def place_rewards(
    rewards: Sequence[float], lengths: Sequence[int], placement: str, discount: float
) -> list[float]:
    """Return a reward per sampled token, given each turn's reward and number of tokens.

    All but `per_turn` are OpenManus-RL's, and place the episode's total. Under `discounted` each
    turn spreads the total times `discount` to the power of the tokens sampled after it.
    """
    total, count = math.fsum(rewards), sum(lengths)
    placed: list[float] = []
    if placement == "per_turn":
        for reward, length in zip(rewards, lengths, strict=True):
            placed += [0.0] * (length - 1) + [reward]
    elif placement == "discounted":
        for length in lengths:
            later = count - len(placed) - length
            placed += [total * discount**later / length] * length
    elif placement == "uniform_positive" and total > 0:
        placed = [total / count] * count
    else:
        placed = [0.0] * (count - 1) + [total]
    return placed


def _derive(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])
