"""An AutoGen agent with an MCP calculator, as a program that knows nothing of rlfuse.

It runs in an environment of its own: see autogen-requirements.txt.
"""

import asyncio
import json
import os
import re
import sys

import httpx
from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    UserMessage,
)
from autogen_ext.models.openai import OpenAIChatCompletionClient
from autogen_ext.tools.mcp import McpWorkbench, StdioServerParams

MODEL_INFO = {
    "family": "unknown",
    "function_calling": True,
    "json_output": False,
    "structured_output": False,
    "vision": False,
}


def worked_example(expression, result):
    """A model as small as SmolLM2-135M calls no tool until it has seen one called."""
    arguments = json.dumps({"expression": expression})
    call = FunctionCall(id=result, name="calculate", arguments=arguments)
    output = FunctionExecutionResult(call_id=result, name="calculate", content=result)
    return [
        UserMessage(content=f"What is {expression}?", source="user"),
        AssistantMessage(content=[call], source="solver"),
        FunctionExecutionResultMessage(content=[output]),
        AssistantMessage(content=f"It is {result}.", source="solver"),
    ]


async def solve(question):
    base_url = os.environ["OPENAI_BASE_URL"]
    client = OpenAIChatCompletionClient(model="policy", base_url=base_url, model_info=MODEL_INFO)
    examples = [*worked_example("12 * 34", "408"), *worked_example("57 * 21", "1197")]
    calculator = StdioServerParams(
        command=sys.executable, args=["-m", "mcp_server_calculator"], read_timeout_seconds=300
    )
    async with McpWorkbench(calculator) as workbench:
        agent = AssistantAgent(
            "solver",
            model_client=client,
            workbench=workbench,
            system_message="Use the calculator.",
            model_context=UnboundedChatCompletionContext(examples),
            max_tool_iterations=2,
        )
        result = await agent.run(task=question)
    return result.messages[-1].to_text()


if __name__ == "__main__":
    task = json.load(sys.stdin)["task"]
    answer = asyncio.run(solve(task["question"]))
    httpx.post(
        os.environ["OPENAI_BASE_URL"] + "/reward",
        json={"reward": float(re.findall(r"\d+", answer)[-1:] == [task["result"]])},
        headers={"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
        timeout=60,
    ).raise_for_status()
