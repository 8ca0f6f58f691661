"""An MCP server whose tools misbehave."""

import asyncio
import os

from mcp.server.fastmcp import FastMCP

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


server.run()
