"""Report a reward from inside an agent."""

import functools
import http.client
import inspect
import json
import os
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from rlfuse.agents._checks import as_reward

# A process runs one attempt at a time, so its threads and child processes all find it here.
URL_VARIABLE = "RLFUSE_BASE_URL"
KEY_VARIABLE = "RLFUSE_API_KEY"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def emit_reward(value: float) -> None:
    """Record a reward for the running rollout. The last one counts. Elsewhere, do nothing."""
    body = json.dumps({"reward": as_reward(value)})
    if URL_VARIABLE not in os.environ:
        return
    url = urlsplit(os.environ[URL_VARIABLE])
    headers = {"Authorization": f"Bearer {os.environ[KEY_VARIABLE]}"}
    with closing(http.client.HTTPConnection(url.netloc, timeout=120)) as connection:
        connection.request("POST", f"{url.path}/reward", body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"the reward was refused: {response.read().decode()}")


def reward(function: _Function) -> _Function:
    """Make a function, sync or async, emit what it returns, unless that is None."""

    def emitted(value: Any) -> Any:
        if value is not None:
            emit_reward(value)
        return value

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        return emitted(function(*args, **kwargs))

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return emitted(await function(*args, **kwargs))

    return cast(_Function, awaited if inspect.iscoroutinefunction(function) else plain)
