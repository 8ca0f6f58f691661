"""AgentGym's environment servers: how they differ, their client, and one that the run starts."""

import json
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rlfuse import _subprocess
from rlfuse.config import PORT, EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._interaction import EpisodeError, as_reward, overdue
from rlfuse.rollout.environments._interface import Outcome

if TYPE_CHECKING:
    import httpx

MAX_REPLY_BYTES = 16 << 20
LOG_NAME = "env_server.log"

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Dialect:
    task_key: str  # in /reset
    id_key: str = "id"
    text_key: str = "observation"  # in /step's reply
    prefix: str = ""  # of every route
    creates_with_task: bool = False
    has_score: bool = False  # the episode's reward so far
    reset_options: Mapping[str, Any] = field(default_factory=dict)


DIALECTS = {
    "textcraft": Dialect(task_key="data_idx"),
    "babyai": Dialect(task_key="data_idx", has_score=True),
    "sciworld": Dialect(task_key="data_idx", has_score=True),
    "alfworld": Dialect(task_key="game", reset_options={"world_type": "Text"}),
    "wordle": Dialect(task_key="seed", prefix="/wordle"),
    "maze": Dialect(task_key="game", prefix="/maze"),
    "webshop": Dialect(task_key="session_id", id_key="env_idx", text_key="state"),
    "sqlgym": Dialect(task_key="item_id", id_key="env_idx", text_key="state"),
    "searchqa": Dialect(task_key="id", id_key="env_idx", creates_with_task=True),
}


def task_number(task: Task, name: str) -> int:
    """`textcraft_286` is the server's task 286, wherever its row lies in the file."""
    item = task.extra.get("item_id")
    match = re.fullmatch(r"(?:(.*)_)?([0-9]{1,18})", str(item))
    if match is None:
        raise ValueError(
            f"{task.origin}: env.name={name} needs an item_id such as {name}_7, got {item!r:.60}"
        )
    if match[1] in DIALECTS and match[1] != name:
        raise ValueError(f"{task.origin}: {item} isn't a task of env.name={name}")
    return int(match[2])


class _TransientError(EpisodeError):
    """Another try might succeed."""


class _UnsentError(_TransientError):
    """No connection was made, so the server can't have acted."""


def _client_for(url: str, timeout: float) -> "httpx.Client":
    import httpx  # slow to import, and users' environment files import this package

    # A server may close an idle connection just as a step is sent, and no step can be resent.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(base_url=url, timeout=timeout, limits=limits, trust_env=False)


class AgentGym:
    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        assert config.name is not None
        assert config.url is not None
        self.name, self.dialect = config.name, DIALECTS[config.name]
        self.reset_options = {**self.dialect.reset_options, **config.kwargs}
        self.holders: dict[Any, _AgentGymEnvironment] = {}  # by the server's id
        self._retries, self._timeout = config.retries, limits.timeout
        base = config.url.rstrip("/").removesuffix(self.dialect.prefix) + self.dialect.prefix
        self._client = _client_for(base, limits.timeout)

    def environment(self) -> "_AgentGymEnvironment":
        return _AgentGymEnvironment(self)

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
        import httpx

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


class _AgentGymEnvironment:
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


class AgentGymServer:
    """Without `env.server` it is someone else's, and is only checked at the start."""

    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        self.url = config.url or f"http://127.0.0.1:{_free_port()}"
        address = urlsplit(self.url)
        port = str(address.port or (443 if address.scheme == "https" else 80))
        words = [word.replace(PORT, port) for word in config.server]
        self._command = _subprocess.locate_command(words, "env.server") if words else None
        self._limits = limits
        self._client = _client_for(self.url, limits.timeout)
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes]

    @contextmanager
    def running(self, folder: Path) -> Iterator[None]:
        if self._command is None:
            if not self._answers(self._limits.timeout):
                raise ValueError(f"env.url: no server answers at {self.url}")
            yield
            return
        if self._answers(self._limits.timeout):
            raise ValueError(f"env.server: a server already answers at {self.url}")
        with (folder / LOG_NAME).open("a+b") as self._log:
            try:
                self._start()
                yield
            finally:
                self._stop()

    def revive(self) -> str | None:
        """Replace a server that died or hangs, and return what to tell the user.

        Call it between rollouts only: a new server would mistake older episodes' ids for its own.
        """
        if self._process is None:
            return None
        status = self._process.poll()
        if status is None and self._answers(self._limits.timeout):
            return None
        self._stop()
        self._start()
        fate = "stopped answering" if status is None else f"ended with status {status}"
        return f"the environment server {fate} and was started again; see {LOG_NAME}"

    def _start(self) -> None:
        assert self._command is not None
        self._process = _subprocess.start(
            self._command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=subprocess.STDOUT
        )
        timeout = self._limits.start_timeout
        deadline = time.monotonic() + timeout
        problem = f"didn't answer at {self.url} within episode.start_timeout={timeout:g} s"
        while (left := deadline - time.monotonic()) > 0:
            if self._answers(left):
                return
            if (status := self._process.poll()) is not None:
                problem = f"ended with status {status}"
                break
            time.sleep(_POLL_SECONDS)
        raise ValueError(_subprocess.with_output(f"env.server {problem}", self._log))

    def _stop(self) -> None:
        if self._process is not None:
            _subprocess.stop(self._process)
            self._process = None

    def _answers(self, timeout: float) -> bool:
        """The servers have no common route for this, so a 404 will do."""
        import httpx

        try:
            with self._client.stream("GET", self.url, timeout=timeout) as response:
                return not response.is_server_error
        except httpx.HTTPError:
            return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
