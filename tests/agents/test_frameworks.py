"""Real agent frameworks with their default clients, which find the proxy by its variables."""

import os
from urllib.parse import urlsplit

import pytest

from rlfuse.agents import LLM, Proxy, TrajectoryAdapter
from rlfuse.rollout import Completion
from rlfuse.rollout._sampler import TransformersSampler
from support.agents import run_tasks
from support.tiny_models import save_checkpoint, tiny_model

CALL = '<tool_call>{"name": "add", "arguments": {"a": 20, "b": 22}}</tool_call>'


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def with_openai_agents(streamed):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="adder", instructions="Be brief.", tools=[function_tool(add)])
    if not streamed:
        return (await Runner.run(agent, "20 + 22?")).final_output
    events = [event async for event in Runner.run_streamed(agent, "20 + 22?").stream_events()]
    raw = [event.data for event in events if event.type == "raw_response_event"]
    return "".join(one.delta for one in raw if one.type == "response.output_text.delta")


async def with_pydantic_ai(streamed):
    from pydantic_ai import Agent

    agent = Agent("openai:policy", instructions="Be brief.", tools=[add])
    if not streamed:
        return (await agent.run("20 + 22?")).output
    async with agent.run_stream("20 + 22?") as result:
        return await result.get_output()


@pytest.mark.usefixtures("local_workers")
@pytest.mark.parametrize("framework", [with_openai_agents, with_pydantic_ai])
def test_a_tool_loop_runs_and_trains_as_one_segment(framework, tmp_path, monkeypatch):
    async def agent(task, resources):
        assert urlsplit(os.environ["OPENAI_BASE_URL"]).hostname == "127.0.0.1"
        return await framework(streamed=task) == "It is 42."

    def sample(self, prompts, sampling):
        prompt = self.tokenizer.decode(prompts[0].tokens)
        said = "It is 42." if "<tool_response>42<" in prompt else CALL
        tokens = self.tokenizer.encode(f"{said}</s>")
        return [[Completion(tokens, [-1.0] * len(tokens), False)]]

    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it uploads to OpenAI
    monkeypatch.setattr(TransformersSampler, "sample", sample)
    path = save_checkpoint(tmp_path, tiny_model(max_position_embeddings=2048))
    template = "{% for m in messages %}>{{ m.content }}</s>{% endfor %}>"
    (tmp_path / "chat_template.jinja").write_text(template)
    options = {"initial_resources": {"main_llm": LLM(model=path)}, "proxy": Proxy(api_key="k")}
    for rollout, spans in run_tasks(agent, [False, True], **options):
        trajectory = TrajectoryAdapter().adapt(rollout, spans)
        assert (trajectory.error, trajectory.reward) == (None, 1)
        assert trajectory.metrics == {"agent/calls": 2, "agent/segments": 1}
        roles = [message["role"] for message in trajectory.transcript]
        assert roles == ["system", "user", "assistant", "tool", "assistant"]
        assert all("response_id" in span.attributes for span in spans[:2])
