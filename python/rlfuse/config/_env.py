"""The `env` keys of a language model."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from rlfuse._user_code import is_spec
from rlfuse.config._keys import ARGUMENTS, Range, at_least, key, refuse

PORT = "{port}"
AGENTGYM_NAMES = (
    "textcraft",
    "babyai",
    "sciworld",
    "alfworld",
    "wordle",
    "maze",
    "webshop",
    "sqlgym",
    "searchqa",
)


def _own_or(*names: str) -> Range:
    return Range(lambda name: name in names or is_spec(name), f"{', '.join(names)} or file.py:name")


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@dataclass
class EnvSection:
    name: str | None = key(
        None,
        f"`file.py:Class`, or an AgentGym server's dialect: {', '.join(AGENTGYM_NAMES)}",
        _own_or(*AGENTGYM_NAMES),
        shown="no environment",
    )
    kwargs: dict[str, Any] = key({}, "keywords for the class, or more fields for `/reset`")
    action_parser: str = key(
        "react",
        "finds the action in a turn: `react`, `text` (all of it) or `file.py:function`",
        _own_or("react", "text"),
    )
    prompt: str | None = key(
        None,
        "`react`, or `file.py:name` of instructions or of a function that gives the first messages",
        _own_or("react"),
        shown="the task's own",
    )
    url: str | None = key(
        None,
        "the AgentGym server",
        Range(_is_url, "an address such as http://127.0.0.1:36001"),
        shown="a free loopback port, with `env.server`",
        free=True,
    )
    server: list[str] = key(
        [],
        "`[program, argument, ...]` that starts it; `{port}` stands for its port",
        ARGUMENTS,
        free=True,
    )
    retries: int = key(
        3, "further tries of a request that is safe to repeat", at_least(0), free=True
    )

    def resolve(self) -> None:
        if self.name in AGENTGYM_NAMES and not self.url:
            if not self.server:
                raise ValueError(f"name={self.name} needs env.url, or env.server to start one")
            if not any(PORT in word for word in self.server):
                raise ValueError(f"server needs {PORT} among its arguments, or env.url")
        if self.name and self.name not in AGENTGYM_NAMES:
            reason = f"applies only to AgentGym servers, not to {self.name}"
            refuse(self, ("url", "server", "retries"), reason)
