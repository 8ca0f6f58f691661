"""OpenEnv's servers, through its own client. Each episode is a session of its own."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import httpx
from openenv import GenericEnvClient

from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._chat import ToolCall, tool_schema
from rlfuse.rollout._interaction import EpisodeError, ToolResult, as_reward, overdue
from rlfuse.rollout._records import Instance
from rlfuse.rollout._replies import read_object
from rlfuse.rollout._tools import read_result
from rlfuse.rollout.environments._agentgym import http_client
from rlfuse.rollout.environments._interface import Outcome

_POLL_SECONDS = 0.05


class _FullError(EpisodeError):
    """The server takes no further session."""


class _InvalidActionError(EpisodeError):
    """The server's action class refused it."""


class OpenEnvClient:
    """An instance stands for one of the sessions that a server takes at once."""

    def __init__(self, limits: EpisodeSection) -> None:
        self._limits = limits

    def create(self, url: str, held: list[Instance], wanted: int, task: Task) -> None:
        with ExitStack() as sessions, suppress(_FullError):
            for number in range(wanted):
                sessions.enter_context(closing(self.session(url, wait=number == 0)))
                if number not in (one.id for one in held):
                    held.append(Instance(url, number))

    def discard(self, instances: Sequence[Instance]) -> None:
        """No session is open between rollouts."""

    def close(self) -> None:
        pass

    def session(self, url: str, *, wait: bool = True) -> Any:
        """A server frees a session's place only a moment after it was closed."""
        timeout = self._limits.timeout
        deadline = time.monotonic() + (timeout if wait else 20 * _POLL_SECONDS)
        while True:
            client = GenericEnvClient(
                url,
                connect_timeout_s=timeout,
                message_timeout_s=timeout,
                websocket_ping_interval_s=None,  # a busy server would lose the session
                mode="simulation",
            ).sync()
            try:
                with self.calling("session"):
                    _ask_state(client)
                return client
            except EpisodeError as error:
                client.close()
                if not isinstance(error, _FullError):
                    raise
                if time.monotonic() > deadline:
                    raise EpisodeError(str(error)) if wait else error from None
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        what = f"the OpenEnv server's {name}"
        try:
            yield
        except TimeoutError:
            raise EpisodeError(overdue(what, self._limits.timeout)) from None
        except Exception as error:  # the client gives the server's code only in its text
            kinds = {"CAPACITY_REACHED": _FullError, "VALIDATION_ERROR": _InvalidActionError}
            kind = kinds.get(str(error).rpartition("(code: ")[2][:-1], EpisodeError)
            raise kind(f"{what} failed: {error!s:.300}") from None


def _ask_state(client: Any) -> None:
    """A server says that it is full only in reply to a first message."""
    try:
        client.state()
    except RuntimeError as error:
        if "(code: EXECUTION_ERROR)" not in str(error):  # many have no state before a reset
            raise


class OpenEnv(OpenEnvClient):
    """Its actions are text, JSON or tool calls, as the server's schema says."""

    action_pattern = None

    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        super().__init__(limits)
        assert config.url
        self.config = config
        self.tools: list[Mapping[str, Any]] = []
        for url in config.url:
            try:
                self._read_actions(url)
                return
            except (EpisodeError, httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                problem = f"{url} doesn't describe its actions as an OpenEnv server: {error}"
        raise ValueError(f"env.url: {problem}")

    def environment(self, instance: Instance | None) -> "_OpenEnvSession":
        assert instance
        return _OpenEnvSession(self, instance)

    def action(self, text: str) -> Mapping[str, Any] | None:
        given = read_object(text)
        if self._field is None or (given and self._field in given):
            return given
        if self._fields[self._field].get("type") != "string":
            with suppress(ValueError, RecursionError):
                return {self._field: json.loads(text)}
        return {self._field: text}

    def text(self, observation: Mapping[str, Any]) -> str:
        keys = self.config.observation_keys
        if missing := [key for key in keys if key not in observation and not self.tools]:
            raise EpisodeError(
                f"env.observation_keys: there is no {missing[0]!r} among {', '.join(observation)}"
            )
        shown = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key in keys or [key for key in observation if key != "metadata"]
            if (value := observation.get(key)) not in (None, "", [], {})
        }
        is_alone = len(keys or observation.keys() - {"metadata"}) == 1
        return "\n".join(text if is_alone else f"{key}: {text}" for key, text in shown.items())

    def _read_actions(self, url: str) -> None:
        with http_client(self._limits.timeout) as client:
            schema = client.get(f"{url.rstrip('/')}/schema").raise_for_status().json()["action"]
        self._fields = {k: x for k, x in schema["properties"].items() if k != "metadata"}
        names = schema.get("required") or list(self._fields)
        self._field = names[0] if len(names) == 1 else None
        shown = {key: schema[key] for key in ("required", "$defs") if key in schema}
        self.schema = json.dumps({"properties": self._fields, **shown}, ensure_ascii=False)
        self.hint = "" if self._field else f"An action is a JSON object: {self.schema}"
        if not self._fields or {"type", "tool_name", "arguments"} == self._fields.keys():
            with closing(self.session(url)) as session, self.calling("list of tools"):
                listed = session.step({"type": "list_tools"}).observation["tools"]
            self.tools = [tool_schema(one, one["input_schema"]) for one in listed]
            self.hint = ""


class _OpenEnvSession:
    def __init__(self, server: OpenEnv, instance: Instance) -> None:
        self._server, self._instance = server, instance
        self._client: Any = None
        self._socket: Any = None

    def reset(self, task: Task, seed: int) -> str:
        given = task.extra.get("reset") or {}
        own = read_object(given) if isinstance(given, str) else given
        if not isinstance(own, Mapping):
            raise EpisodeError(f"the column reset must hold keywords, got {given!r:.60}")
        keywords = {"seed": seed, **self._server.config.kwargs}
        keywords |= {key: value for key, value in own.items() if value is not None}
        try:
            self._client = self._server.session(self._instance.url)
        except EpisodeError:
            self._instance.failed = self._instance.unanswered = True
            raise
        self._socket = self._client.async_client._ws
        with self._server.calling("reset"):
            observation = self._client.reset(**keywords).observation
        return f"{self._server.text(observation)}\n\n{self._server.hint}".strip()

    def step(self, action: str) -> Outcome:
        if (fields := self._server.action(action)) is not None:
            with suppress(_InvalidActionError):
                observation, reward, done = self._step(fields)
                return Outcome(self._server.text(observation), reward, done)
        return Outcome(f"That isn't a valid action. Its schema is: {self._server.schema}")

    def call(self, call: ToolCall) -> tuple[ToolResult, float, bool]:
        action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        observation, reward, done = self._step(action)
        result, error = observation.get("result"), observation.get("error")
        if error:
            return ToolResult(str(error["message"]), failed=True), reward, done
        if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
            return ToolResult(self._server.text(observation)), reward, done
        names = {"structuredContent": "structured_content", "isError": "is_error"}
        return read_result(result | {k: result.get(x) for k, x in names.items()}), reward, done

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _step(self, action: Mapping[str, Any]) -> tuple[Mapping[str, Any], float, bool]:
        with self._server.calling("step"):
            result = self._client.step(dict(action))
        # The client reconnects in silence, to a new environment, and has no public sign of it.
        if self._client.async_client._ws is not self._socket:
            raise EpisodeError("the OpenEnv server closed the episode's session")
        reward = as_reward(result.reward or 0, "the OpenEnv server")
        return result.observation, reward, bool(result.done)
