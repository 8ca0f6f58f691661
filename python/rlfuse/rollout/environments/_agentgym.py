"""A client for AgentGym's environment servers."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._episodes._threads import overdue
from rlfuse.rollout._episodes._world import EpisodeError, as_reward
from rlfuse.rollout.environments._dialects import DIALECTS, task_number
from rlfuse.rollout.environments._interface import Outcome

MAX_REPLY_BYTES = 16 << 20

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0


class _TransientError(EpisodeError):
    """Another try might succeed."""


class _UnsentError(_TransientError):
    """No connection was made, so the server can't have acted."""


def make_client(url: str, timeout: float) -> httpx.Client:
    # A server may close an idle connection just as a step is sent, and no step can be resent.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(base_url=url, timeout=timeout, limits=limits, trust_env=False)


class AgentGym:
    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        assert config.name is not None
        assert config.url is not None
        self.name, self.dialect = config.name, DIALECTS[config.name]
        self.reset_options = {**self.dialect.reset_options, **config.kwargs}
        self.holders: dict[Any, _Environment] = {}  # by the server's id
        self._retries, self._timeout = config.retries, limits.timeout
        base = config.url.rstrip("/").removesuffix(self.dialect.prefix) + self.dialect.prefix
        self._client = make_client(base, limits.timeout)

    def environment(self) -> "_Environment":
        return _Environment(self)

    def close(self) -> None:
        self._client.close()

    def request(self, route: str, fields: Mapping[str, Any]) -> Any:
        retried = _UnsentError if route == "/step" else _TransientError
        for tries in range(0 if route == "/close" else self._retries):
            with suppress(retried):
                return self._request_once(route, fields)
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2**tries, _LONGEST_PAUSE_SECONDS))
        return self._request_once(route, fields)

    def _request_once(self, route: str, fields: Mapping[str, Any]) -> Any:
        what = f"the {self.name} server's {route}"
        try:
            status, body = self._exchange(route, fields, what)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _UnsentError(f"{what} can't be reached: {error}") from None
        except httpx.TimeoutException:
            raise _TransientError(overdue(what, self._timeout)) from None
        except httpx.HTTPError as error:
            raise _TransientError(f"{what} broke off: {error}") from None
        if not httpx.codes.is_success(status):
            kind = _TransientError if status >= 500 or status == 429 else EpisodeError
            raise kind(f"{what} gave HTTP {status}: {body[:200].decode(errors='replace')}")
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            raise EpisodeError(f"{what} gave no JSON: {body[:200]!r}") from None
        if isinstance(reply, dict) and reply.get("error"):
            raise EpisodeError(f"{what} failed: {reply['error']!s:.200}")
        return reply

    def _exchange(self, route: str, fields: Mapping[str, Any], what: str) -> tuple[int, bytes]:
        deadline = time.monotonic() + self._timeout  # httpx limits only the wait for each piece
        if route == "/observation":
            stream = self._client.stream("GET", route, params=fields)
        else:
            stream = self._client.stream("POST", route, json=fields)
        body = bytearray()
        with stream as response:
            for piece in response.iter_bytes():
                body += piece
                if len(body) > MAX_REPLY_BYTES:
                    raise EpisodeError(f"{what} gave more than {MAX_REPLY_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise _TransientError(overdue(what, self._timeout))
        return response.status_code, bytes(body)


class _Environment:
    def __init__(self, server: AgentGym) -> None:
        self._server, self._dialect = server, server.dialect
        self._id: int | str | None = None
        self._score = 0.0

    def reset(self, task: Task, seed: int) -> str:
        which = {self._dialect.task_key: task_number(task, self._server.name)}
        created = self._server.request("/create", which if self._dialect.creates_with_task else {})
        given = created.get(self._dialect.id_key) if isinstance(created, dict) else created
        if not isinstance(given, int | str):
            raise self._unreadable("/create", created)
        self._id = given
        self._server.holders[given] = self
        first = self._text(self._request("/reset", {**self._server.reset_options, **which}))
        if first is None:
            first = self._text(reply := self._request("/observation", {}))
            if first is None:
                raise self._unreadable("/observation", reply)
        return first

    def step(self, action: str) -> Outcome:
        reply = self._request("/step", {"action": action})
        text = self._text(reply)
        if text is None or not isinstance(reply, dict) or "done" not in reply:
            raise self._unreadable("/step", reply)
        key = "score" if self._dialect.has_score else "reward"
        reward = as_reward(reply.get(key), f"the {self._server.name} server's {key!r}")
        if self._dialect.has_score:
            reward, self._score = reward - self._score, reward
        return Outcome(text, reward, bool(reply["done"]))

    def close(self) -> None:
        if self._server.holders.get(self._id) is self:
            del self._server.holders[self._id]
            with suppress(EpisodeError):  # many servers have no such route
                self._server.request("/close", {self._dialect.id_key: self._id})

    def _request(self, route: str, fields: Mapping[str, Any]) -> Any:
        self._check_id()
        reply = self._server.request(route, {**fields, self._dialect.id_key: self._id})
        self._check_id()
        return reply

    def _check_id(self) -> None:
        """A server that was restarted hands out the same ids again."""
        if self._server.holders.get(self._id) is not self:
            name = self._server.name
            raise EpisodeError(f"the {name} server gave environment {self._id} to another episode")

    def _text(self, reply: Any) -> str | None:
        if isinstance(reply, list):
            reply = reply[0] if reply else None
        if not isinstance(reply, dict):
            return reply if isinstance(reply, str) else None
        text, actions = reply.get(self._dialect.text_key), reply.get("available_actions")
        if not isinstance(text, str):
            return None
        if actions and isinstance(actions, list):
            return f"{text}\nAvailable actions: {', '.join(map(str, actions))}"
        return text

    def _unreadable(self, route: str, reply: Any) -> EpisodeError:
        name = self._server.name
        return EpisodeError(f"the reply to {route} isn't that of a {name} server: {reply!r:.200}")
