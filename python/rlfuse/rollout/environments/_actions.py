"""Episodes in an environment: turns become actions, and observations become messages.

The default is the ReAct convention: the model thinks, then names an action or gives its answer.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

from rlfuse import _user_code
from rlfuse.config import EnvSection, EpisodeSection, ToolsSection, refuse
from rlfuse.data import Task
from rlfuse.rollout._chat import Message, ToolCall
from rlfuse.rollout._interaction import (
    EpisodeError,
    Feedback,
    ToolResult,
    refusals,
    shortened,
    tool_feedback,
    tool_options,
    within,
)
from rlfuse.rollout._records import Instance
from rlfuse.rollout._replies import Reply
from rlfuse.rollout.environments._interface import Environment

MAX_TURN_CHARS = 1_000_000  # the rest of a turn isn't searched

INSTRUCTIONS = (
    "Work on the task one step at a time. In each turn, reason briefly inside <think> and "
    "</think>, then give exactly one action inside <action> and </action>, and stop: its result "
    "comes in the next message. When nothing is left to do, give your final answer inside "
    "<response> and </response>."
)

_TAG = r"<(?P<tag>(?i:action|act|answer|response))>"
_LABEL = r"\**(?: \d+)?[:\uff1a]\**"
_LINE_START = r"^[ \t>#*-]*"
_NAMED = re.compile(rf"(?<![^\s*])(?:Action|ACTION){_LABEL}")
# From the surest mark to the least sure, as a thought may say "action:" too.
_MARKS = (
    re.compile(rf"{_TAG}|{_LINE_START}(?:Action|ACTION){_LABEL}", re.MULTILINE),
    re.compile(rf"(?<=[.!?] )\**(?:Action|ACTION){_LABEL}"),
    re.compile(rf"{_LINE_START}(?:next |final )?action{_LABEL}", re.MULTILINE | re.IGNORECASE),
    re.compile(rf"\A.*(?<![^\s*])action{_LABEL}", re.DOTALL | re.IGNORECASE),
)
_FENCE = re.compile(r"```(?:\w*\n)?(.*?)```", re.DOTALL)
_FULL_STOP = re.compile(r"""(?<=[\w\])"'`*])[.!,\u3002\uff01]+\Z""")  # not the dots of "cd .."
_QUOTED = re.compile(r"""(\*\*|[`"'])((?:(?!\1).)+)\1""")


class RemoteEnvironment(Environment, Protocol):
    """An environment in another process. It limits its calls' time, and checks their results."""

    def close(self) -> None: ...


class ToolEnvironment(RemoteEnvironment, Protocol):
    """The environment of a provider that has tools."""

    def call(self, call: ToolCall) -> tuple[ToolResult, float, bool]:
        """Return the result, the reward, and whether the episode is over."""


class EnvironmentProvider(Protocol):
    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        """If it has any, the model acts by calling them."""

    @property
    def action_pattern(self) -> str | None:
        """Its own convention, which comes before ReAct's. The first group is the action."""

    def environment(self, instance: Instance | None) -> RemoteEnvironment: ...

    def close(self) -> None: ...


class EnvironmentInteraction:
    """A provider's environments, with the built-in or the user's prompt and action parser."""

    def __init__(
        self,
        provider: EnvironmentProvider,
        config: EnvSection,
        tools: ToolsSection,
        limits: EpisodeSection,
    ) -> None:
        self._provider, self._limits = provider, limits
        self.chat_options = tool_options(provider.tools, tools) if provider.tools else {}
        if provider.tools:
            refuse(config, ["action_parser"], "doesn't apply: the actions are calls", prefix="env.")
        else:
            refuse(tools, None, "doesn't apply: the environment has no tools", prefix="tools.")
        self._parser: Any = config.action_parser
        if _user_code.is_spec(config.action_parser):
            self._parser = _user_code.load(config.action_parser, "action parser")
        self._prompt: Any = INSTRUCTIONS if config.prompt else ""
        if config.prompt and _user_code.is_spec(config.prompt):
            self._prompt = _user_code.load(config.prompt, "prompt")

    def session(self, instance: Instance | None) -> "_EnvironmentSession":
        return _EnvironmentSession(self._provider.environment(instance), self)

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
        if self._parser == "text":
            return reply.text, False
        if self._parser == "react":
            pattern = self._provider.action_pattern
            own = pattern and re.search(pattern, reply.content, re.DOTALL)
            return (own[1].strip(), False) if own else read_turn(reply.content)
        call = partial(self._parser, reply.text)
        action = within(self._limits.timeout, "env.action_parser", call)
        if not isinstance(action, str | None):
            raise EpisodeError(f"env.action_parser must return text or None, got {action!r:.60}")
        return action, action is None

    def call_tools(self, environment: ToolEnvironment, reply: Reply) -> Feedback:
        results, total, done = [], 0.0, False
        for call in reply.calls:
            result, reward, done = environment.call(call)
            results.append((call.name, result))
            total += reward
            if done:
                break
        feedback = tool_feedback(results + refusals(reply), self._limits.max_observation_chars)
        return replace(feedback, reward=total, done=done or feedback.done)


class _EnvironmentSession:
    def __init__(self, environment: RemoteEnvironment, interaction: EnvironmentInteraction) -> None:
        self._environment, self._interaction = environment, interaction

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        observation = self._interaction.observation(self._environment.reset(task, seed) or "")
        return self._interaction.opening(messages, observation)

    def respond(self, reply: Reply) -> Feedback:
        if self._interaction.chat_options:
            return self._interaction.call_tools(cast(ToolEnvironment, self._environment), reply)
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

    Of equally sure marks the first counts, since a model that runs on makes up what follows its
    action. Without a mark, the whole content is the action.
    """
    spoken = content[:MAX_TURN_CHARS]
    if (named := _NAMED.search(spoken)) and (end := spoken.find("\nObservation:", named.end())) > 0:
        spoken = spoken[:end]
    mark = next(filter(None, (pattern.search(spoken) for pattern in _MARKS)), None)
    if mark is None:
        return _bare(content), False
    rest = spoken[mark.end() :].strip()
    if not mark.groupdict().get("tag") and (inner := re.match(_TAG, rest)):
        mark, rest = inner, rest[inner.end() :]
    if not (tag := mark.groupdict().get("tag")):
        fence = _FENCE.match(rest)
        return fence[1].strip() if fence else _bare(rest.partition("\n")[0]), False
    inside = rest.partition(f"</{tag}>")[0].rpartition(f"<{tag}>")[2].strip()
    if tag.lower() == "response":
        return inside, True
    label = _NAMED.match(inside)
    return _bare(inside[label.end() :] if label else inside), False


def _bare(action: str) -> str:
    """Take a line out of its quotes and off its full stop. Several lines are code, and stay."""
    if "\n" in (action := action.strip()):
        return action
    action = _FULL_STOP.sub("", action)
    quoted = _QUOTED.fullmatch(action)
    return _FULL_STOP.sub("", quoted[2]) if quoted else action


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
