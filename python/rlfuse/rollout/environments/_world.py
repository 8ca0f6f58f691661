"""Environments as an episode's world: turns become actions, and observations become messages."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from rlfuse import _user_code
from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._chat import Message
from rlfuse.rollout._episodes._threads import within
from rlfuse.rollout._episodes._world import EpisodeError, Response, shortened
from rlfuse.rollout.environments._interface import Environment
from rlfuse.rollout.environments._react import INSTRUCTIONS, first_messages, read_turn


class Remote(Environment, Protocol):
    """An environment in another process. It limits its calls' time, and checks their results."""

    def close(self) -> None: ...


class Provider(Protocol):
    def environment(self) -> Remote: ...

    def close(self) -> None: ...


class EnvironmentWorld:
    def __init__(self, provider: Provider, config: EnvSection, limits: EpisodeSection) -> None:
        self._provider = provider
        self._wording = _Wording(config, limits)
        self.chat_options: Mapping[str, Any] = {}

    def session(self) -> "_Session":
        return _Session(self._provider.environment(), self._wording)

    def close(self) -> None:
        self._provider.close()


class _Wording:
    """The built-in or the user's prompt and action parser."""

    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        self._limits = limits
        self._parser: Any = config.action_parser
        if _user_code.is_spec(config.action_parser):
            self._parser = _user_code.load(config.action_parser, "action parser")
        self._prompt: Any = INSTRUCTIONS if config.prompt else ""
        if config.prompt and _user_code.is_spec(config.prompt):
            self._prompt = _user_code.load(config.prompt, "prompt")

    def observation(self, text: str) -> str:
        return shortened(text, self._limits.max_observation_chars)

    def opening(self, messages: Sequence[Message], observation: str) -> Sequence[Message]:
        if isinstance(self._prompt, str):
            return first_messages(messages, observation, self._prompt)
        call = partial(self._prompt, messages=messages, observation=observation)
        result = within(self._limits.timeout, "env.prompt", call)
        if not (result and isinstance(result, list | tuple) and all(map(_is_message, result))):
            raise EpisodeError(f"env.prompt must return chat messages, got {result!r:.60}")
        return result

    def read(self, text: str) -> tuple[str, bool]:
        """Return the action or the final answer, and whether it is final."""
        if isinstance(self._parser, str):
            return read_turn(text) if self._parser == "react" else (text, False)
        action = within(self._limits.timeout, "env.action_parser", partial(self._parser, text))
        if not isinstance(action, str | None):
            raise EpisodeError(f"env.action_parser must return text or None, got {action!r:.60}")
        return (text, True) if action is None else (action, False)


class _Session:
    def __init__(self, environment: Remote, wording: _Wording) -> None:
        self._environment, self._wording = environment, wording

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        observation = self._wording.observation(self._environment.reset(task, seed) or "")
        return self._wording.opening(messages, observation)

    def respond(self, text: str) -> Response:
        action, final = self._wording.read(text)
        if final:
            return Response(done=True, answer=action)
        observation, reward, done = self._environment.step(action)
        message = {"role": "user", "content": self._wording.observation(observation)}
        return Response(messages=[message], reward=reward, done=done, action=action)

    def close(self) -> None:
        self._environment.close()


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in keys)
