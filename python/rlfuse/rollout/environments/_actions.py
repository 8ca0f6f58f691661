"""Episodes in an environment: turns become actions, and observations become messages.

The default is the ReAct convention: the model thinks, then names an action or gives its answer.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from rlfuse import _user_code
from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._chat import Message
from rlfuse.rollout._interaction import EpisodeError, Feedback, shortened, within
from rlfuse.rollout._replies import Reply
from rlfuse.rollout.environments._interface import Environment

MAX_TURN_CHARS = 1_000_000  # the rest of a turn isn't searched

INSTRUCTIONS = (
    "Work on the task one step at a time. In each turn, reason briefly inside <think> and "
    "</think>, then give exactly one action inside <action> and </action>, and stop: its result "
    "comes in the next message. When nothing is left to do, give your final answer inside "
    "<response> and </response>."
)

_MARK = re.compile(r"<(action|act|response)>|(?<![^\s*])action:\**", re.IGNORECASE)
_FENCE = re.compile(r"```(?:\w*\n)?(.*?)```", re.DOTALL)


class RemoteEnvironment(Environment, Protocol):
    """An environment in another process. It limits its calls' time, and checks their results."""

    def close(self) -> None: ...


class EnvironmentProvider(Protocol):
    def environment(self) -> RemoteEnvironment: ...

    def close(self) -> None: ...


class EnvironmentInteraction:
    """A provider's environments, with the built-in or the user's prompt and action parser."""

    def __init__(
        self, provider: EnvironmentProvider, config: EnvSection, limits: EpisodeSection
    ) -> None:
        self._provider, self._limits = provider, limits
        self.chat_options: Mapping[str, Any] = {}
        self._parser: Any = config.action_parser
        if _user_code.is_spec(config.action_parser):
            self._parser = _user_code.load(config.action_parser, "action parser")
        self._prompt: Any = INSTRUCTIONS if config.prompt else ""
        if config.prompt and _user_code.is_spec(config.prompt):
            self._prompt = _user_code.load(config.prompt, "prompt")

    def session(self) -> "_EnvironmentSession":
        return _EnvironmentSession(self._provider.environment(), self)

    def close(self) -> None:
        self._provider.close()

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

    def read(self, reply: Reply) -> tuple[str | None, bool]:
        """Return the action or the final answer, if one is marked, and whether the episode ends."""
        if isinstance(self._parser, str):
            return read_turn(reply.content) if self._parser == "react" else (reply.text, False)
        call = partial(self._parser, reply.text)
        action = within(self._limits.timeout, "env.action_parser", call)
        if not isinstance(action, str | None):
            raise EpisodeError(f"env.action_parser must return text or None, got {action!r:.60}")
        return action, action is None


class _EnvironmentSession:
    def __init__(self, environment: RemoteEnvironment, interaction: EnvironmentInteraction) -> None:
        self._environment, self._interaction = environment, interaction

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        observation = self._interaction.observation(self._environment.reset(task, seed) or "")
        return self._interaction.opening(messages, observation)

    def respond(self, reply: Reply) -> Feedback:
        action, final = self._interaction.read(reply)
        if final or action is None:
            return Feedback(done=True, answer=action)
        observation, reward, done = self._environment.step(action)
        message = {"role": "user", "content": self._interaction.observation(observation)}
        return Feedback(messages=[message], reward=reward, done=done, action=action)

    def close(self) -> None:
        self._environment.close()


def read_turn(content: str) -> tuple[str, bool]:
    """Return the action or the final answer, and whether it is final.

    The first mark counts, since a model that runs on makes up what follows its action. Without a
    mark, the whole content is the action, and the environment says what it makes of it.
    """
    spoken = content[:MAX_TURN_CHARS]
    mark = _MARK.search(spoken)
    if mark is None:
        return content.strip(), False
    rest = spoken[mark.end() :].strip()
    if mark[1]:
        return rest.partition(f"</{mark[1]}>")[0].strip(), mark[1].lower() == "response"
    if rest.startswith(("<action>", "<act>")):
        return rest.partition(">")[2].partition("</act")[0].strip(), False
    fence = _FENCE.match(rest)
    return (fence[1] if fence else rest.partition("\n")[0]).strip(), False


def first_messages(
    messages: Sequence[Message], observation: str, instructions: str = ""
) -> list[Message]:
    """Messages of one role are joined, as many chat templates insist that roles alternate."""
    result = list(messages)
    if instructions and result and result[0]["role"] == "system":
        result[0] = _extended(result[0], instructions)
    elif instructions:
        result.insert(0, {"role": "system", "content": instructions})
    if observation and result and result[-1]["role"] == "user":
        result[-1] = _extended(result[-1], observation)
    elif observation:
        result.append({"role": "user", "content": observation})
    return result


def _extended(message: Message, text: str) -> Message:
    return {**message, "content": f"{message['content'].rstrip()}\n\n{text}"}


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in keys)
