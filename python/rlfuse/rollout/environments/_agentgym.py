"""AgentGym's environment servers: how they differ, and their client."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlfuse.config import EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._interaction import EpisodeError, as_reward, overdue
from rlfuse.rollout._records import Instance
from rlfuse.rollout.environments._interface import Outcome

if TYPE_CHECKING:
    import httpx

MAX_REPLY_BYTES = 16 << 20

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_ACTION_LINE = 'End each turn with a line of "Action:" and'
_MAZE_RULES = (
    "Find your way to the goal of a maze in as few moves as you can. A position is a row and a "
    "column: moving down adds 1 to the first number, and moving right adds 1 to the second. You "
    f"can't pass a wall. {_ACTION_LINE} one of: move up, move down, move left, move right."
)
_WORDLE_RULES = (
    "Find a secret word of five letters within six guesses. The reply to a guess has a mark for "
    "each of its letters: g if the word has it in that place, y if the word has it elsewhere, and "
    f"b if the word lacks it. {_ACTION_LINE} your guess, with spaces between its letters, as in: "
    "Action: c r a n e"
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    task_key: str  # in /reset
    id_key: str = "id"
    text_key: str = "observation"  # in /step's reply
    prefix: str = ""  # of every route
    creates_with_task: bool = False
    has_score: bool = False  # the episode's reward so far
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    rules: str = ""  # where the server doesn't tell them
    words_route: str = ""  # lists the only words that the game takes
    action_pattern: str | None = None


DIALECTS = {
    "textcraft": Dialect(task_key="data_idx"),
    "babyai": Dialect(task_key="data_idx", has_score=True),
    "sciworld": Dialect(task_key="data_idx", has_score=True),
    "alfworld": Dialect(task_key="game", reset_options={"world_type": "Text"}),
    "wordle": Dialect(
        task_key="seed", prefix="/wordle", rules=_WORDLE_RULES, words_route="/filtered_vocab"
    ),
    "maze": Dialect(task_key="game", prefix="/maze", rules=_MAZE_RULES),
    "webshop": Dialect(task_key="session_id", id_key="env_idx", text_key="state"),
    "sqlgym": Dialect(
        task_key="item_id",
        id_key="env_idx",
        text_key="state",
        action_pattern=r"```sql\b(.*?)(?:```|\Z)",
    ),
    "searchqa": Dialect(
        task_key="id",
        id_key="env_idx",
        creates_with_task=True,
        action_pattern=r"(<(search|answer)>.*?(?:</\2>|\Z))",  # the server reads these tags itself
    ),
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


def http_client(timeout: float) -> "httpx.Client":
    import httpx  # slow to import, and users' environment files import this package

    # A server may close an idle connection just as a step is sent, and no step can be resent.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(timeout=timeout, limits=limits, trust_env=False)


class AgentGym:
    tools = ()

    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        assert config.name is not None
        self.name, self.dialect = config.name, DIALECTS[config.name]
        self.action_pattern = self.dialect.action_pattern
        self.reset_options = {**self.dialect.reset_options, **config.kwargs}
        self._retries, self._timeout = config.retries, limits.timeout
        self._client = http_client(limits.timeout)

    def create(self, url: str, held: list[Instance], wanted: int, task: Task) -> None:
        """One at a time, as servers count without a lock. A full one repeats its ids in turn."""
        dialect, repeats = self.dialect, 0
        which = (
            {dialect.task_key: task_number(task, self.name)} if dialect.creates_with_task else {}
        )
        while repeats <= len(held) < wanted:
            created = self.request(Instance(url, ""), "/create", which)
            given = created.get(dialect.id_key) if isinstance(created, dict) else created
            if not isinstance(given, int | str):
                raise self.unreadable("/create", created)
            if given in (one.id for one in held):
                repeats += 1
            else:
                held.append(Instance(url, given))

    def discard(self, instances: Sequence[Instance]) -> None:
        for one in instances:
            try:
                self.request(one, "/close", {self.dialect.id_key: one.id})
            except _TransientError:
                return  # each of the others would take as long to fail
            except EpisodeError:
                continue  # many servers have no such route

    def environment(self, instance: Instance | None) -> "_AgentGymEnvironment":
        assert instance
        return _AgentGymEnvironment(self, instance)

    def close(self) -> None:
        self._client.close()

    def request(self, instance: Instance, route: str, fields: Mapping[str, Any]) -> Any:
        retried = _UnsentError if route == "/step" else _TransientError
        try:
            for tries in range(0 if route == "/close" else self._retries):
                with suppress(retried):
                    return self._request_once(instance, route, fields)
                time.sleep(min(_FIRST_PAUSE_SECONDS * 2**tries, _LONGEST_PAUSE_SECONDS))
            return self._request_once(instance, route, fields)
        except _UnsentError:
            instance.failed = instance.unanswered = True
            raise

    def unreadable(self, route: str, reply: Any) -> EpisodeError:
        return EpisodeError(
            f"the reply to {route} isn't that of a {self.name} server: {reply!r:.200}"
        )

    def _request_once(self, instance: Instance, route: str, fields: Mapping[str, Any]) -> Any:
        import httpx

        what, prefix = f"the {self.name} server's {route}", self.dialect.prefix
        url = instance.url.rstrip("/").removesuffix(prefix) + prefix + route
        method = "GET" if route in ("/observation", self.dialect.words_route) else "POST"
        try:
            status, body = self._exchange(method, url, fields, what)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _UnsentError(f"{what} can't be reached at {instance.url}: {error}") from None
        except (httpx.HTTPError, TimeoutError) as error:
            instance.failed = instance.unanswered = True  # the server may yet act on it
            is_late = isinstance(error, httpx.TimeoutException | TimeoutError)
            problem = overdue(what, self._timeout) if is_late else f"{what} broke off: {error}"
            raise _TransientError(problem) from None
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

    def _exchange(
        self, method: str, url: str, fields: Mapping[str, Any], what: str
    ) -> tuple[int, bytes]:
        deadline = time.monotonic() + self._timeout  # httpx limits only the wait for each piece
        sent: dict[str, Any] = {"params" if method == "GET" else "json": fields}
        body = bytearray()
        with self._client.stream(method, url, **sent) as response:
            for piece in response.iter_bytes():
                body += piece
                if len(body) > MAX_REPLY_BYTES:
                    raise EpisodeError(f"{what} gave more than {MAX_REPLY_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise TimeoutError
        return response.status_code, bytes(body)


class _AgentGymEnvironment:
    def __init__(self, server: AgentGym, instance: Instance) -> None:
        self._server, self._dialect, self._instance = server, server.dialect, instance
        self._score = 0.0

    def reset(self, task: Task, seed: int) -> str:
        which = {self._dialect.task_key: task_number(task, self._server.name)}
        self._instance.failed = True  # a server that was restarted doesn't know it
        reply = self._request("/reset", {**self._server.reset_options, **which})
        self._instance.failed = self._instance.unanswered
        goal = reply.get("task_description") if isinstance(reply, dict) else None
        if (first := self._text(reply)) is None:
            first = self._text(reply := self._request("/observation", {}))
            if first is None:
                raise self._server.unreadable("/observation", reply)
        parts = (self._dialect.rules, self._words(), goal, first)
        return "\n\n".join(str(part) for part in parts if part)

    def step(self, action: str) -> Outcome:
        reply = self._request("/step", {"action": action})
        text = self._text(reply)
        if text is None or not isinstance(reply, dict) or "done" not in reply:
            raise self._server.unreadable("/step", reply)
        key = "score" if self._dialect.has_score else "reward"
        reward = as_reward(reply.get(key), f"the {self._server.name} server's {key!r}")
        if self._dialect.has_score:
            reward, self._score = reward - self._score, reward
        return Outcome(text, reward, bool(reply["done"]))

    def close(self) -> None:
        """The next episode resets it."""

    def _request(self, route: str, fields: Mapping[str, Any]) -> Any:
        fields = {**fields, self._dialect.id_key: self._instance.id}
        return self._server.request(self._instance, route, fields)

    def _words(self) -> str:
        try:
            words = self._dialect.words_route and self._request(self._dialect.words_route, {})
        except _TransientError:
            raise
        except EpisodeError:  # it has no such route
            return ""
        return f"The words are: {' '.join(map(str, words))}" if isinstance(words, list) else ""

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
