import gzip
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from rlfuse.agents import LLM, MessagesAdapter, Proxy, TrajectoryAdapter
from rlfuse.agents._algorithms._base import block_on
from rlfuse.agents._otel import spans_from_otlp
from rlfuse.agents._proxy._engine import ChatCall, ChatEngine, ChatFormat
from rlfuse.agents._proxy._protocol import ChatRequest, Refusal, parse
from rlfuse.rollout import Completion, Sampling
from rlfuse.rollout._sampler import TransformersSampler
from support.agents import completion, post, scripted_endpoint, served, wait_until
from support.tiny_models import tiny_model, tiny_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(tmp_path_factory.mktemp("proxy"), max_request_bytes=20_000) as running:
        yield running


@pytest.fixture
def attempt(server, tiny_path):
    return server.attempt(main_llm=LLM(model=tiny_path, sampling_parameters={"max_tokens": 6}))


def client(attempt):
    return openai.OpenAI(base_url=attempt.base_url, api_key=attempt.api_key, max_retries=0)


def chat(attempt, **body):
    return post(f"{attempt.base_url}/chat/completions", {"messages": HELLO, **body})


def say(monkeypatch, *texts):
    """Have the tiny model's sampler give these answers, in turn."""
    answers, tokenizer = iter(texts), tiny_tokenizer()

    def sample(self, prompts, sampling):
        tokens = [*tokenizer(next(answers), add_special_tokens=False)["input_ids"], 2]
        return [[Completion(tokens, [-1.0] * len(tokens), False)]]

    monkeypatch.setattr(TransformersSampler, "sample", sample)


def test_the_recorded_tokens_and_logprobs_are_the_models(server, attempt):
    answer = client(attempt).chat.completions.create(
        model="gpt-4o", messages=HELLO, temperature=0.7, seed=3, n=2, logprobs=True
    )
    [span] = server.spans(attempt)
    prompt, tokenizer = span.attributes["prompt_token_ids"], tiny_tokenizer()
    assert tokenizer.decode(prompt) == "<s>hello|>"
    for choice, recorded in zip(answer.choices, span.attributes["choices"], strict=True):
        tokens = recorded["token_ids"]
        assert 0 < len(tokens) <= 6
        assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
        logits = tiny_model()(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = (logits.double() / 0.7).log_softmax(-1)[range(len(tokens)), tokens]
        assert recorded["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert [token.logprob for token in choice.logprobs.content] == recorded["logprobs"]
    assert answer.usage.prompt_tokens == len(prompt)


def test_tool_calls_stream_and_their_results_reach_the_prompt(server, attempt, monkeypatch):
    say(monkeypatch, CALL, "It is 1. Observation: no", "<tool_call>{oops</tool_call>")
    completions = client(attempt).chat.completions
    options = {"model": "m", "tools": TOOLS, "stream_options": {"include_usage": True}}
    with completions.stream(messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion()
    [call] = streamed.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
    assert streamed.choices[0].finish_reason == "tool_calls"
    assert streamed.usage.completion_tokens == len(CALL) + 1

    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "1"}]}
    messages = [*HELLO, streamed.choices[0].message.model_dump(exclude_none=True), result]
    second = completions.create(model="m", messages=messages, tools=TOOLS, stop=" Observation:")
    assert second.choices[0].message.content == "It is 1."
    malformed = completions.create(model="m", messages=HELLO, tools=TOOLS).choices[0].message
    assert (malformed.content, malformed.tool_calls) == ("<tool_call>{oops</tool_call>", None)

    prompt = tiny_tokenizer().decode(server.spans(attempt)[1].attributes["prompt_token_ids"])
    assert '"name": "add"' in prompt.partition("hello")[0]
    assert prompt.endswith(f"hello|{CALL}|<tool_response>1</tool_response>|>")
    talks = MessagesAdapter().adapt(*server.finish(attempt)).messages
    assert [len(talk) for talk in talks] == [4, 2]


def test_calls_that_arrive_together_share_a_batch(server, tiny_path, monkeypatch):
    sizes, sample, release = [], TransformersSampler.sample, threading.Event()

    def counting(self, prompts, sampling):
        sizes.append(len(prompts))
        release.wait(60)
        return sample(self, prompts, sampling)

    attempts = [server.attempt(main_llm=LLM(model=tiny_path)) for _ in range(6)]
    alone = [chat(one, seed=n, max_tokens=5).json()["choices"] for n, one in enumerate(attempts)]
    waiting = server.proxy._running.router._local[tiny_path]._calls._waiting
    monkeypatch.setattr(TransformersSampler, "sample", counting)
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(chat, one, seed=n, max_tokens=5) for n, one in enumerate(attempts)]
        wait_until(lambda: sizes and sizes[0] + waiting.qsize() == 6)
        release.set()
    assert [answer.result().json()["choices"] for answer in answers] == alone
    assert len(sizes) <= 2


def test_a_runs_sampling_overrides_the_agents_but_keeps_its_stop_texts():
    sampler, seen = TransformersSampler(tiny_model(), tiny_tokenizer(), 8), []
    sample = sampler.sample
    sampler.sample = lambda prompts, sampling: seen.append(sampling) or sample(prompts, sampling)
    request = ChatRequest(messages=HELLO, temperature=0, top_p=0.1, max_tokens=1, stop="!")
    run = Sampling(max_new_tokens=50, temperature=0.9, top_p=0.8, stop=("?",))
    long = ChatRequest(messages=[{"role": "user", "content": "x" * 20}])
    engine = ChatEngine(sampler, ChatFormat(context=20, tool_format="hermes"))
    calls = [ChatCall(request=long, seed=0), ChatCall(request=request, seed=0, sampling=run)]
    refused, _, _ = engine.answer([*calls, ChatCall(request=request, seed=0)])
    assert (refused.status, refused.code) == (400, "context_length_exceeded")
    assert seen == [
        Sampling(max_new_tokens=20 - 8, temperature=0.9, top_p=0.8, stop=("?", "!")),
        Sampling(max_new_tokens=1, temperature=0.0, top_p=0.1, stop=("!",)),
    ]


def test_an_upstream_gets_its_own_key_and_model_and_gives_token_ids(server):
    logprobs = {"content": [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": -0.25}]}
    answer = {**completion("ab", token_ids=[7, 8], logprobs=logprobs), "prompt_token_ids": [1, 5]}
    with scripted_endpoint(lambda body: answer) as upstream:
        defaults = {"temperature": 0.3, "max_completion_tokens": 9}
        llm = LLM(model="big", endpoint=upstream.url, api_key="real", sampling_parameters=defaults)
        attempt = server.attempt(main_llm=llm)
        assert attempt.resources["main_llm"].api_key != "real"
        chunks = client(attempt).chat.completions.create(
            model="other", messages=HELLO, stream=True, max_tokens=4, extra_body={"top_k": 2}
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ab"
        assert chat(attempt).json()["choices"] == completion("ab", logprobs=None)["choices"]
    headers, body = upstream.requests[0]
    assert headers["Authorization"] == "Bearer real"
    asked = {"model": "big", "messages": HELLO, "temperature": 0.3, "max_tokens": 4, "top_k": 2}
    assert body == {**asked, "logprobs": True, "return_token_ids": True}
    segment = TrajectoryAdapter().adapt(*server.finish(attempt)).segments[0]
    assert (segment.tokens, segment.logprobs) == ((1, 5, 7, 8), (0, 0, -0.5, -0.25))


def test_an_upstream_that_refuses_token_ids_is_asked_for_them_once(server):
    def strict(body):
        return (400, {"error": "unknown"}) if {"return_token_ids", "logprobs"} & set(body) else "ok"

    with scripted_endpoint(strict) as upstream:
        attempt = server.attempt(main_llm=LLM(model="m", endpoint=upstream.url))
        assert [chat(attempt).status_code for _ in range(2)] == [200, 200]
    assert len(upstream.requests) == 4
    assert "didn't return token ids" in TrajectoryAdapter().adapt(*server.finish(attempt)).error


@pytest.mark.parametrize(
    ("answer", "status", "message"),
    [
        (None, 502, "didn't answer"),
        ((429, {"error": "slow down, real"}), 429, "slow down, ..."),
        ({"choices": []}, 502, "gave no chat completion"),
    ],
)
def test_an_upstreams_failure_reaches_the_agent_and_the_spans(server, answer, status, message):
    with scripted_endpoint(lambda body: answer) as upstream:
        attempt = server.attempt(main_llm=LLM(model="m", endpoint=upstream.url, api_key="real"))
        response = chat(attempt)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]
    assert message in TrajectoryAdapter().adapt(*server.finish(attempt)).error


def test_an_answer_that_the_agent_gave_up_on_is_not_recorded(server):
    release = threading.Event()
    with scripted_endpoint(lambda body: release.wait(60) and "late") as upstream:
        attempt = server.attempt(main_llm=LLM(model="m", endpoint=upstream.url))
        with pytest.raises(openai.APITimeoutError):
            client(attempt).chat.completions.create(model="m", messages=HELLO, timeout=0.3)
        assert post(f"{attempt.base_url}/reward", {"reward": 0}).status_code == 200
        release.set()
        chat(attempt)
    assert [span.name for span in server.spans(attempt)] == ["rlfuse.reward", "rlfuse.chat"]


def test_calls_are_routed_by_model_and_named_by_sub_agent(server):
    with scripted_endpoint(lambda body: "one") as one, scripted_endpoint(lambda b: "two") as two:
        main, judge = LLM(model="m", endpoint=one.url), LLM(model="m", endpoint=two.url)
        attempt = server.attempt(judge=judge, main_llm=main, aide=LLM(model="a", endpoint=two.url))
        names = [attempt.resources[name].model for name in ("judge", "aide", "main_llm")]
        said = [chat(attempt, model=name, user="u").json() for name in [*names, "m", "gpt-4o"]]
        client(attempt).chat.completions.create(
            model="m", messages=HELLO, extra_headers={"X-Agent-Name": "writer"}
        )
        lost = chat(server.attempt(a=main, b=judge), model="gpt-4o")
    assert [one["choices"][0]["message"]["content"] for one in said] == ["two"] * 2 + ["one"] * 3
    facts = [(span.attributes["main"], span.attributes["agent"]) for span in server.spans(attempt)]
    assert facts == [(False, "u")] * 2 + [(True, "u")] * 3 + [(True, "writer")]
    assert (lost.status_code, "its models are a, b" in lost.text) == (404, True)


def test_bad_requests_are_refused_with_their_cause(server, attempt):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    url = attempt.base_url
    for response, status, message in [
        (chat(attempt, messages=[]), 400, "messages"),
        (chat(attempt, temperature=-1), 400, "temperature"),
        (chat(attempt, messages=image), 400, "text only"),
        (chat(attempt, messages=[{"role": "user", "content": "x" * 600}]), 400, "limit is 511"),
        (chat(attempt, padding="x" * 20_000), 413, "max_request_bytes=20000"),
        (chat(server.attempt(main_llm=LLM(model="./absent"))), 404, "isn't a folder"),
        (post(f"{url}/reward", {"reward": "1"}), 400, "reward"),
        (httpx.post(f"{url}/reward", content='{"reward": NaN}'), 400, "finite"),
        (httpx.post(f"{url}/reward", content=iter([b" " * 15_000] * 2)), 413, "larger"),
        (post(f"{url}/traces", {}), 415, "protobuf"),
        (post(f"{url}/embeddings", {}), 404, "/chat/completions"),
        (post(url.replace("/at-", "/at-0") + "/reward", {"reward": 1}), 404, "no attempt"),
    ]:
        assert (response.status_code, message in response.json()["error"]["message"]) == (
            status,
            True,
        )
    packed = {"content": gzip.compress(b" " * 10**6), "headers": {"Content-Encoding": "gzip"}}
    assert httpx.post(f"{url}/traces", **packed).status_code == 413
    assert chat(attempt).status_code == 200

    _, spans = server.finish(attempt)
    assert chat(attempt).status_code == post(f"{url}/reward", {"reward": 1}).status_code == 410
    assert server.spans(attempt) == spans


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_any_address_but_loopback_needs_a_key(host):
    with pytest.raises(ValueError, match="isn't loopback, so the proxy needs an api_key"):
        Proxy(host=host)


def test_a_key_guards_every_route(tmp_path):
    with served(tmp_path, api_key="sesame") as server:
        attempt = server.attempt()
        assert attempt.base_url.startswith("http://127.0.0.1:")

        def status(route, key):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            url = f"{attempt.base_url}/{route}"
            return httpx.post(url, json={"reward": 1}, headers=headers, verify=False).status_code

        routes = ("chat/completions", "reward", "traces")
        assert {status(route, key) for route in routes for key in (None, "sesam")} == {401}
        assert server.spans(attempt) == []
        assert status("reward", attempt.api_key) == 200


def traced(*exporters):
    provider = TracerProvider(shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("plan"), pytest.raises(KeyError):  # noqa: SIM117
        with tracer.start_as_current_span("tool", attributes={"n": 2, "args": ["a", "b"]}):
            raise KeyError("k")


def test_opentelemetry_spans_arrive_alike_over_otlp_and_from_the_sdk(server):
    sent, direct, memory = server.attempt(), server.attempt(), InMemorySpanExporter()
    traced(OTLPSpanExporter(f"{sent.base_url}/traces", compression=Compression.Gzip), memory)
    for span in memory.get_finished_spans():
        block_on(server.store.add_otel_span(direct.rollout.rollout_id, direct.attempt_id, span))

    tool, plan = server.spans(sent)
    assert (tool.name, tool.attributes) == ("tool", {"n": 2, "args": ["a", "b"]})
    assert (tool.parent_id, plan.parent_id, plan.error) == (plan.span_id, None, None)
    assert (tool.error, tool.events[0]["name"]) == ("KeyError: 'k'", "exception")
    assert plan.start_time <= tool.start_time <= tool.end_time <= plan.end_time
    own = dict.fromkeys(["rollout_id", "attempt_id", "sequence_id"])
    assert [vars(one) | own for one in server.spans(direct)] == [vars(tool) | own, vars(plan) | own]


def test_damaged_bodies_are_read_or_refused():
    traced(memory := InMemorySpanExporter())
    traces = encode_spans(memory.get_finished_spans()).SerializeToString()
    calls = [{"function": {"name": "add", "arguments": "{}"}}]
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "1"},
    ]
    request = json.dumps({"messages": messages, "tools": TOOLS, "max_tokens": 1}).encode()
    sampler = TransformersSampler(tiny_model(), tiny_tokenizer(), 8)
    sampler.sample = lambda prompts, _: [[Completion([5], [-1.0])] for _ in prompts]
    engine = ChatEngine(sampler, ChatFormat(context=512, tool_format="hermes"))
    readers = {
        traces: lambda body: json.dumps([vars(one) for one in spans_from_otlp(body, "r", "a")]),
        request: lambda body: engine.answer([ChatCall(request=parse(ChatRequest, body), seed=0)]),
    }
    generator = random.Random(0)
    for whole, read in readers.items():
        refused = 0
        for _ in range(300):
            body = bytearray(whole)
            body[generator.randrange(len(body))] = generator.randrange(128)
            try:
                read(bytes(body))
            except (Refusal, ValueError):
                refused += 1
        assert 0 < refused < 300
    with pytest.raises(Refusal, match="recursion"):
        parse(ChatRequest, '{"tools": ' + "[" * 5000)
