"""Tools that the model calls, on a long-lived MCP server that is replaced when it hangs or dies."""

import json
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO, cast

import anyio
import mcp
from anyio.from_thread import start_blocking_portal
from mcp import ClientSession, StdioServerParameters, stdio_client, types

from rlfuse._subprocess import REPEATABLE, guarded, with_output
from rlfuse.config import EpisodeSection, ToolsSection
from rlfuse.data import Task
from rlfuse.rollout._chat import Message, ToolCall
from rlfuse.rollout._interaction import EpisodeError, Feedback, overdue, shortened
from rlfuse.rollout._replies import Reply

_MAX_LOG_BYTES = 1 << 20
# The SDK's second major version renamed it.
_McpError: Any = getattr(mcp, "MCPError", None) or getattr(mcp, "McpError")  # noqa: B009


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False  # the tool said so, which the model gets to read


class ToolInteraction:
    """An episode lasts until the model takes a turn without a call."""

    def __init__(self, config: ToolsSection, limits: EpisodeSection) -> None:
        self._config, self._limits = config, limits
        self._slots = threading.Semaphore(config.concurrency)
        self._lock = threading.Lock()
        try:
            self._server = _McpServer(config, limits.start_timeout)
        except EpisodeError as error:
            raise ValueError(f"tools.command: {error}") from None
        self._names = [tool["function"]["name"] for tool in self._server.tools]
        if not self._names:
            self.close()
            raise ValueError("tools.command: the server has no tools")
        self.chat_options = {
            "tools": self._server.tools,
            "tool_format": config.format,
            "tool_prompt": config.prompt,
        }

    def session(self) -> "_ToolSession":
        return _ToolSession(self)

    def close(self) -> None:
        self._server.close()

    def respond(self, reply: Reply) -> Feedback:
        results = [self._call(call) for call in reply.calls]
        messages = [
            {
                "role": "tool",
                "name": call.name,
                "content": shortened(result.text, self._limits.max_observation_chars),
            }
            for call, result in zip(reply.calls, results, strict=True)
        ]
        counts = {"tools/calls": len(results), "tools/errors": sum(r.failed for r in results)}
        return Feedback(messages=messages, done=not results, counts=counts)

    def _call(self, call: ToolCall) -> ToolResult:
        if call.name not in self._names:
            known = ", ".join(self._names)
            return ToolResult(f"There is no tool {call.name}. The tools are: {known}", failed=True)
        with self._slots:  # the time limit starts here, so a hang costs no call that was queued
            return self._live_server().call(call, self._limits.timeout)

    def _live_server(self) -> "_McpServer":
        with self._lock:
            # Asked first, so that a server that died while idle costs no episode.
            if not self._server.is_alive(self._limits.timeout):
                self._server.close()
                self._server = _McpServer(self._config, self._limits.start_timeout)
            return self._server


class _ToolSession:
    """Episodes share the server, and have no state of their own."""

    def __init__(self, tools: ToolInteraction) -> None:
        self._tools = tools

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        return messages

    def respond(self, reply: Reply) -> Feedback:
        return self._tools.respond(reply)

    def close(self) -> None:
        pass


class _McpServer:
    """One server process, and the event loop that the SDK needs."""

    def __init__(self, config: ToolsSection, start_timeout: float) -> None:
        self._hung = False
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
            message = with_output(f"the tool server {cause}", self._log)
            self.close()
            raise EpisodeError(message) from None

    def call(self, call: ToolCall, timeout: float) -> ToolResult:
        if os.fstat(self._log.fileno()).st_size > _MAX_LOG_BYTES:
            self._log.truncate(0)
        try:
            arguments = dict(call.arguments)
            result = self._ask(timeout, self._session.call_tool, call.name, arguments)
        except TimeoutError:
            self._hung = True
            raise EpisodeError(overdue(f"the tool {call.name}", timeout)) from None
        except _McpError as error:
            if self.is_alive(timeout):
                return ToolResult(error.error.message, failed=True)
            raise EpisodeError(f"the tool server died in a call of {call.name}") from None
        texts = [part.get("text", f"[{part['type']}]") for part in result["content"]]
        if not texts and "structuredContent" in result:
            texts = [json.dumps(result["structuredContent"], ensure_ascii=False)]
        return ToolResult("\n".join(texts), failed=bool(result.get("isError")))

    def is_alive(self, timeout: float) -> bool:
        if self._hung:
            return False
        try:
            self._ask(timeout, self._session.send_ping)
        except _McpError as error:  # a refusal is an answer too
            return bool(error.error.code != types.CONNECTION_CLOSED)
        except Exception:
            return False
        return True

    def close(self) -> None:
        with suppress(Exception):  # the SDK raises the broken pipes of a server that died
            self._stack.close()

    def _ask(self, timeout: float, request: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        async def ask() -> Any:
            with anyio.fail_after(timeout):
                return _as_sent(await request(*arguments))

        return self._portal.call(ask)

    @asynccontextmanager
    async def _open(self, config: ToolsSection) -> AsyncIterator[ClientSession]:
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
            pages = [_as_sent(await self._session.list_tools())]
            while cursor := pages[-1].get("nextCursor"):
                following = types.PaginatedRequestParams(cursor=cursor)
                pages.append(_as_sent(await self._session.list_tools(params=following)))
        return [_schema(tool) for page in pages for tool in page["tools"]]


def _as_sent(result: Any) -> Any:
    """The protocol's field names are the same in every version of the SDK; its own are not."""
    return result.model_dump(by_alias=True, exclude_none=True)


def _schema(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    described = {"name": tool["name"], "description": tool.get("description", "")}
    return {"type": "function", "function": {**described, "parameters": tool["inputSchema"]}}
