"""Tools that the model calls, on MCP servers that are replaced when they hang or die."""

import json
import os
import tempfile
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any, TextIO, cast

import anyio
import mcp
from anyio.from_thread import start_blocking_portal
from jsonschema import Draft202012Validator, validators
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client
from referencing import Registry

from rlfuse._subprocess import REPEATABLE, guarded, with_output
from rlfuse.config import EpisodeSection, ToolServer, ToolsSection, read_servers
from rlfuse.data import Task
from rlfuse.rollout._chat import Message, ToolCall, tool_schema
from rlfuse.rollout._interaction import (
    EpisodeError,
    Feedback,
    ToolResult,
    overdue,
    refusals,
    tool_feedback,
    tool_options,
)
from rlfuse.rollout._records import Instance
from rlfuse.rollout._replies import Reply

_MAX_LOG_BYTES = 1 << 20
_CLOSE_SECONDS = 10.0
# The SDK's second major version renamed it.
_McpError: Any = getattr(mcp, "MCPError", None) or getattr(mcp, "McpError")  # noqa: B009


class ToolInteraction:
    """An episode lasts until the model takes a turn without a call."""

    def __init__(self, config: ToolsSection, limits: EpisodeSection) -> None:
        self._limits = limits
        with ExitStack() as stack:
            servers = {
                label: stack.enter_context(closing(_McpServer(server, config, limits)))
                for label, server in read_servers(config).items()
            }
            counts = Counter(tool["name"] for one in servers.values() for tool in one.tools)
            self._tools: dict[str, tuple[_McpServer, Mapping[str, Any]]] = {}
            for label, server in servers.items():
                for tool in server.tools:
                    name = tool["name"]
                    name = f"{label}_{name}" if label and counts[name] > 1 else name
                    if self._tools.setdefault(name, (server, tool))[1] is not tool:
                        raise ValueError(f"tools.servers: two tools would be named {name}")
            self._stack = stack.pop_all()
        schemas = [
            tool_schema({**tool, "name": name}, tool["inputSchema"])
            for name, (_, tool) in self._tools.items()
        ]
        self.chat_options = tool_options(schemas, config)

    def session(self, instance: Instance | None) -> "_ToolSession":
        return _ToolSession(self)

    def close(self) -> None:
        self._stack.close()

    def respond(self, reply: Reply) -> Feedback:
        results = [(call.name, self._call(call)) for call in reply.calls]
        return tool_feedback(results + refusals(reply), self._limits.max_observation_chars)

    def _call(self, call: ToolCall) -> ToolResult:
        """The server judges the arguments first, as many take "2" for 2."""
        if call.name not in self._tools:
            known = ", ".join(self._tools)
            return ToolResult(f"There is no tool {call.name}. The tools are: {known}", failed=True)
        server, tool = self._tools[call.name]
        try:
            return server.call(ToolCall(tool["name"], call.arguments))
        except EpisodeError:
            if not (problem := _misfit(call.arguments, tool["inputSchema"])):
                raise
            return ToolResult(problem, failed=True)


def _misfit(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> str | None:
    """Say how the arguments fail the schema, if they do."""
    with suppress(Exception):  # the schema itself may be broken
        kind = validators.validator_for(schema, default=Draft202012Validator)
        for error in kind(schema, registry=Registry()).iter_errors(arguments):  # fetches no $ref
            return f"Invalid arguments: {'.'.join(map(str, error.path)) or 'all'}: {error.message}"
    return None


def read_result(result: Mapping[str, Any]) -> ToolResult:
    """Most servers give structured content as text too, and then the model reads it once."""
    texts = [_part_text(part) for part in result["content"]]
    if (structured := result.get("structuredContent")) is not None:
        value = structured["result"] if list(structured) == ["result"] else structured
        read = [_json_or_text(text) for text in texts]
        if not texts or value not in [*texts, *read, texts, read]:
            texts.append(json.dumps(structured, ensure_ascii=False))
    return ToolResult("\n".join(texts), failed=bool(result.get("isError")))


def _part_text(part: Mapping[str, Any]) -> str:
    if part["type"] == "text":
        return str(part["text"])
    held = part.get("resource", part)
    facts = [held.get(key) for key in ("uri", "name", "mimeType", "description")]
    label = f"[{', '.join(str(fact) for fact in [part['type'], *facts] if fact)}]"
    return f"{label}\n{held['text']}" if held.get("text") else label


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class _ToolSession:
    """Episodes share the servers, and have no state of their own."""

    def __init__(self, tools: ToolInteraction) -> None:
        self._tools = tools

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        return messages

    def respond(self, reply: Reply) -> Feedback:
        return self._tools.respond(reply)

    def close(self) -> None:
        pass


class _McpServer:
    def __init__(self, server: ToolServer, config: ToolsSection, limits: EpisodeSection) -> None:
        self._timeout = limits.timeout
        self._connect = lambda: _Connection(server, config.pass_env, limits.start_timeout)
        self._slots = threading.Semaphore(config.concurrency)
        self._lock = threading.Lock()
        try:
            self._connection = self._connect()
        except EpisodeError as error:
            raise ValueError(f"{server.key}: {error}") from None
        self.tools = self._connection.tools
        if not self.tools:
            self.close()
            raise ValueError(f"{server.key}: the server has no tools")

    def call(self, call: ToolCall) -> ToolResult:
        with self._slots:  # the time limit starts here, so a hang costs no call that was queued
            with self._lock:
                # Asked first, so that a server that died while idle costs no episode.
                if not self._connection.is_alive(self._timeout):
                    self._connection.close()
                    self._connection = self._connect()
                connection = self._connection
            return connection.call(call, self._timeout)

    def close(self) -> None:
        self._connection.close()


class _Connection:
    """One server process or HTTP session, and the event loop that the SDK needs."""

    def __init__(self, server: ToolServer, variables: Sequence[str], start_timeout: float) -> None:
        self._hung = False
        self._stack = ExitStack()
        self._log = self._stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._pending: set[anyio.CancelScope] = set()
        self._failure: BaseException | None = None
        try:
            self._task, self._session = self._portal.start_task(self._hold, server, variables)
            self._stack.callback(self._end)
            self.tools = self._ask(start_timeout, self._greet)
        except Exception as error:
            verb = f"answer at {server.url}" if server.url else "start"
            late = f"within episode.start_timeout={start_timeout:g} s"
            cause = late if isinstance(error, TimeoutError) else f"({self._failure or error!r})"
            message = with_output(f"the tool server didn't {verb} {cause}", self._log)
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
        except Exception as error:  # the server's refusal, or the SDK's of a result
            if self.is_alive(timeout):
                return ToolResult(str(error), failed=True)
            raise EpisodeError(f"the tool server died in a call of {call.name}") from None
        return read_result(_as_sent(result))

    def is_alive(self, timeout: float) -> bool:
        if self._hung:
            return False
        try:
            self._ask(timeout, self._session.send_ping)
        except _McpError as error:  # a refusal is an answer too, unless it is of an HTTP session
            is_closed = error.error.code == types.CONNECTION_CLOSED
            return not is_closed and "session" not in error.error.message.lower()
        except Exception:
            return False
        return True

    def close(self) -> None:
        with suppress(Exception):  # the SDK raises the broken pipes of a server that died
            self._stack.close()

    def _end(self) -> None:
        """A server that hangs wouldn't answer the request that ends an HTTP session."""
        self._portal.call(self._closing.set)
        wait([self._task], _CLOSE_SECONDS)
        self._task.cancel()

    def _ask(self, timeout: float, request: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        async def ask() -> Any:
            if self._failure is None:
                with anyio.fail_after(timeout), anyio.CancelScope() as scope:
                    self._pending.add(scope)
                    try:
                        return await request(*arguments)
                    finally:
                        self._pending.remove(scope)
            raise ConnectionError(self._failure)

        return self._portal.call(ask)

    async def _hold(
        self, server: ToolServer, variables: Sequence[str], *, task_status: Any
    ) -> None:
        """The SDK raises a failed HTTP request here, and would leave its caller waiting."""
        try:
            async with (
                self._transport(server, variables) as streams,
                ClientSession(*streams[:2]) as session,
            ):
                self._closing = anyio.Event()
                task_status.started(session)
                await self._closing.wait()
        except Exception as error:
            self._failure = error
            while isinstance(self._failure, ExceptionGroup):
                self._failure = self._failure.exceptions[0]
            for scope in self._pending:
                scope.cancel()

    @asynccontextmanager
    async def _transport(self, server: ToolServer, variables: Sequence[str]) -> AsyncIterator[Any]:
        if server.url:
            token = os.environ[server.token_env] if server.token_env else None
            client: Any = create_mcp_http_client(
                {"Authorization": f"Bearer {token}"} if token else None
            )
            client.timeout = None  # each request has a limit of ours
            async with client, streamable_http_client(server.url, http_client=client) as streams:
                yield streams
            return
        program, *arguments = guarded(server.command)
        passed = {name: os.environ[name] for name in variables}
        started = StdioServerParameters(command=program, args=arguments, env=REPEATABLE | passed)
        async with stdio_client(started, errlog=cast(TextIO, self._log)) as streams:
            yield streams

    async def _greet(self) -> list[Mapping[str, Any]]:
        await self._session.initialize()
        pages = [_as_sent(await self._session.list_tools())]
        while cursor := pages[-1].get("nextCursor"):
            following = types.PaginatedRequestParams(cursor=cursor)
            pages.append(_as_sent(await self._session.list_tools(params=following)))
        return [tool for page in pages for tool in page["tools"]]


def _as_sent(result: Any) -> Any:
    """The protocol's field names are the same in every version of the SDK; its own are not."""
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)
