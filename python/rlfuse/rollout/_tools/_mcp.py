"""A long-lived MCP server behind blocking calls, replaced when it hangs or dies."""

import json
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO, cast

import anyio
from anyio.from_thread import start_blocking_portal
from mcp import ClientSession, McpError, StdioServerParameters, stdio_client, types

from rlfuse.rollout._commands import REPEATABLE, guarded, last_words
from rlfuse.rollout._episodes._config import EpisodeConfig
from rlfuse.rollout._episodes._threads import overdue
from rlfuse.rollout._episodes._world import EpisodeError
from rlfuse.rollout._tool_calls import ToolCall
from rlfuse.rollout._tools._config import ToolsConfig

_MAX_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False  # the tool said so, which the model gets to read


class McpServer:
    def __init__(self, config: ToolsConfig, limits: EpisodeConfig) -> None:
        self._config, self._limits = config, limits
        self._slots = threading.Semaphore(config.concurrency)
        self._lock = threading.Lock()
        try:
            self._connection = _Connection(config, limits.start_timeout)
        except EpisodeError as error:
            raise ValueError(f"tools.command: {error}") from None
        self.tools = self._connection.tools

    def call(self, call: ToolCall) -> ToolResult:
        """The time limit starts with the call's turn, so a hang costs no call that was queued."""
        with self._slots:
            for _ in range(2):
                # Only a call that was never sent is tried again: the server had died while idle.
                with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    return self._connected().call(call, self._limits.timeout)
            raise EpisodeError("the tool server ends as soon as it has started")

    def close(self) -> None:
        self._connection.close()

    def _connected(self) -> "_Connection":
        with self._lock:
            if self._connection.broken:
                self._connection.close()
                self._connection = _Connection(self._config, self._limits.start_timeout)
            return self._connection


class _Connection:
    """One server process, and the event loop that the SDK needs."""

    def __init__(self, config: ToolsConfig, start_timeout: float) -> None:
        self.broken = False
        self._stack = ExitStack()
        self._log = self._stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._portal = self._stack.enter_context(start_blocking_portal())
        try:
            opened = self._portal.wrap_async_context_manager(self._open(config))
            self._session = self._stack.enter_context(opened)
            self.tools = self._portal.call(self._greet, start_timeout)
        except Exception as error:
            late = f"didn't start within episode.start_timeout={start_timeout:g} s"
            cause = late if isinstance(error, TimeoutError) else f"didn't start ({error!r})"
            message = f"the tool server {cause}{last_words(self._log)}"
            self.close()
            raise EpisodeError(message) from None

    def call(self, call: ToolCall, timeout: float) -> ToolResult:
        if os.fstat(self._log.fileno()).st_size > _MAX_LOG_BYTES:
            self._log.truncate(0)
        try:
            arguments = dict(call.arguments)
            result = self._portal.call(
                _limited, timeout, self._session.call_tool, call.name, arguments
            )
        except TimeoutError:
            self.broken = True
            raise EpisodeError(overdue(f"the tool {call.name}", timeout)) from None
        except McpError as error:
            if error.error.code != types.CONNECTION_CLOSED or self._is_alive(timeout):
                return ToolResult(error.error.message, failed=True)
            self.broken = True
            raise EpisodeError(f"the tool server died in a call of {call.name}") from None
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            self.broken = True
            raise
        texts = [getattr(part, "text", f"[{part.type}]") for part in result.content]
        if not texts and result.structuredContent is not None:
            texts = [json.dumps(result.structuredContent, ensure_ascii=False)]
        return ToolResult("\n".join(texts), failed=result.isError)

    def close(self) -> None:
        with suppress(Exception):  # the SDK raises the broken pipes of a server that died
            self._stack.close()

    def _is_alive(self, timeout: float) -> bool:
        """The SDK's code for a closed connection is also JSON-RPC's plain server error."""
        with suppress(Exception):
            self._portal.call(_limited, timeout, self._session.send_ping)
            return True
        return False

    @asynccontextmanager
    async def _open(self, config: ToolsConfig) -> AsyncIterator[ClientSession]:
        program, *arguments = guarded(config.command)
        passed = {name: os.environ[name] for name in config.pass_env}
        server = StdioServerParameters(command=program, args=arguments, env=REPEATABLE | passed)
        async with (
            stdio_client(server, errlog=cast(TextIO, self._log)) as streams,
            ClientSession(*streams) as session,
        ):
            yield session

    async def _greet(self, timeout: float) -> list[Mapping[str, Any]]:
        """Return the tools as OpenAI function schemas, which is what chat templates take."""
        with anyio.fail_after(timeout):
            await self._session.initialize()
            pages = [await self._session.list_tools()]
            while cursor := pages[-1].nextCursor:
                following = types.PaginatedRequestParams(cursor=cursor)
                pages.append(await self._session.list_tools(params=following))
        return [_schema(tool) for page in pages for tool in page.tools]


async def _limited(timeout: float, function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
    with anyio.fail_after(timeout):
        return await function(*arguments)


def _schema(tool: types.Tool) -> Mapping[str, Any]:
    described = {"name": tool.name, "description": tool.description or ""}
    return {"type": "function", "function": {**described, "parameters": tool.inputSchema}}
