"""The `tools` keys."""

from dataclasses import dataclass

from rlfuse._keys import GIVEN, at_least, key
from rlfuse.rollout._commands import ARGUMENTS
from rlfuse.rollout._tool_calls import TOOL_FORMAT


@dataclass
class ToolsConfig:
    command: list[str] = key(
        [],
        "`[program, argument, ...]` of an MCP server on stdio; each worker starts one",
        ARGUMENTS,
    )
    pass_env: list[str] = key(
        [], "environment variables that the server gets, besides `PATH`, `HOME` and the like"
    )
    format: str = key(
        "hermes", "how the model writes calls: `hermes`, `json` or `file.py:function`", TOOL_FORMAT
    )
    prompt: str | None = key(
        None,
        "introduces the tools in the system message; `{tools}` stands for their schemas",
        GIVEN,
        shown="the chat template's own, if it has one",
    )
    concurrency: int = key(
        1,
        "calls that a server gets at once; if it hangs or dies, all of those fail",
        at_least(1),
        free=True,
    )
