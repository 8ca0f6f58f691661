"""An MCP server whose tools misbehave."""

import asyncio
import os

from mcp.server.fastmcp import FastMCP
from mcp.types import CallToolResult

server = FastMCP("unruly")
arrived = []


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def die() -> None:
    os._exit(1)


@server.tool()
async def meet() -> str:
    """Returns only once two calls are in flight."""
    arrived.append(True)
    while len(arrived) < 2:
        await asyncio.sleep(0.01)
    return "met"


@server.tool(structured_output=False)
def report() -> CallToolResult:
    parts = [
        {"type": "text", "text": "Found"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "its text"}},
        {"type": "resource", "resource": {"uri": "file:///b", "mimeType": "a/b", "blob": "AA=="}},
        {"type": "resource_link", "uri": "file:///c", "name": "c"},
    ]
    return CallToolResult(content=parts, structuredContent={"hits": 3})


@server.tool()
def evens(below: int) -> list[int]:
    return list(range(0, below, 2))


def careless(count):
    os._exit(1)


server.add_tool(careless)
server._tool_manager.get_tool("careless").parameters["properties"]["count"] = {"type": "integer"}
server.run()
