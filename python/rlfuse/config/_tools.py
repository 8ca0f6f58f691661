"""The `tools` keys."""

from dataclasses import dataclass

from rlfuse._user_code import is_spec
from rlfuse.config._keys import ARGUMENTS, GIVEN, Range, at_least, key

TOOL_FORMAT = Range(
    lambda name: name in ("hermes", "json") or is_spec(name), "hermes, json or file.py:function"
)


@dataclass
class ToolsSection:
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
