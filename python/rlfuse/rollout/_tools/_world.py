"""Tools as an episode's world: it lasts until the model takes a turn without a call."""

from collections.abc import Sequence
from functools import partial

from rlfuse.config import EpisodeSection, ToolsSection
from rlfuse.data import Task
from rlfuse.rollout._chat import Message
from rlfuse.rollout._episodes._threads import within
from rlfuse.rollout._episodes._world import Response, shortened
from rlfuse.rollout._tool_calls import Reply, ToolCall, find_parser
from rlfuse.rollout._tools._mcp import McpServer, ToolResult


class ToolWorld:
    def __init__(self, config: ToolsSection, limits: EpisodeSection) -> None:
        self._limits = limits
        self._parse = find_parser(config.format)
        self._server = McpServer(config, limits)
        self._names = [tool["function"]["name"] for tool in self._server.tools]
        if not self._names:
            self.close()
            raise ValueError("tools.command: the server has no tools")
        self.chat_options = {
            "tools": self._server.tools,
            "tool_format": config.format,
            "tool_prompt": config.prompt,
        }

    def session(self) -> "_Session":
        return _Session(self)

    def close(self) -> None:
        self._server.close()

    def respond(self, text: str) -> Response:
        reply: Reply = within(self._limits.timeout, "tools.format", partial(self._parse, text))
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
        return Response(messages=messages, done=not results, counts=counts)

    def _call(self, call: ToolCall) -> ToolResult:
        if call.name in self._names:
            return self._server.call(call)
        known = ", ".join(self._names)
        return ToolResult(f"There is no tool {call.name}. The tools are: {known}", failed=True)


class _Session:
    """Episodes share the server, and have no state of their own."""

    def __init__(self, world: ToolWorld) -> None:
        self._world = world

    def begin(self, task: Task, messages: Sequence[Message], seed: int) -> Sequence[Message]:
        return messages

    def respond(self, text: str) -> Response:
        return self._world.respond(text)

    def close(self) -> None:
        pass
