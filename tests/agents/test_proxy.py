import gzip
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import openai
import pydantic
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
from support.templates import TEMPLATES, family_tokenizer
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


def scripted_engine(tokenizer, *texts, tool_format="auto", context=100_000):
    """Return `ask(**request)`, which gives an answer or a refusal, and the prompt's text."""
    answers = iter(texts)

    def sample(prompts, sampling):
        tokens = tokenizer.encode(next(answers), add_special_tokens=False)
        return [[Completion(tokens, [-1.0] * len(tokens), False)]]

    def ask(**request):
        [answer] = engine.answer([ChatCall(request=ChatRequest(**request), seed=0)])
        if isinstance(answer, Refusal):
            return answer, None
        return answer.choices[0].message.plain(), tokenizer.decode(answer.prompt_token_ids)

    sampler = SimpleNamespace(tokenizer=tokenizer, end_ids={tokenizer.eos_token_id}, sample=sample)
    engine = ChatEngine(sampler, ChatFormat(context=context, tool_format=tool_format))
    return ask


def result_of(message):
    call = message["tool_calls"][0]["id"]
    return [*HELLO, message, {"role": "tool", "tool_call_id": call, "content": "the result"}]


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
ADD = [{"type": "function", "function": {"name": "add", "description": "+", "parameters": SCHEMA}}]
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
ONLY_THOUGHT = CALL.replace("add", "drop")


@pytest.mark.parametrize(
    ("family", "said", "reasoning"),
    [
        ("qwen3", f"<think>{ONLY_THOUGHT}</think>{CALL}", ONLY_THOUGHT),
        ("qwen3_6", f"Sum.</think>{XML_CALL}", "Sum."),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}', None),
        ("gemma4", "<|tool_call>call:add{a:1}<tool_call|>", None),
        ("gemma", CALL, None),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Sum.<|end|><|start|>assistant to=functions.add"
            '<|channel|>commentary json<|message|>{"a": 1}<|call|>',
            "Sum.",
        ),
    ],
)
def test_a_familys_call_is_read_and_its_turn_written_back(family, said, reasoning):
    ask = scripted_engine(family_tokenizer(family), said, "1")
    message, _ = ask(messages=HELLO, tools=ADD)
    assert (message["content"], message.get("reasoning_content")) == (None, reasoning)
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "add", "arguments": '{"a": 1}'}
    ]
    turn = ask(messages=result_of(message), tools=ADD)[1].partition("hello")[2]
    assert ("the result" in turn, "add" in turn, (reasoning or "") in turn) == (True,) * 3


def test_unfinished_reasoning_runs_no_tool_and_an_unreadable_family_is_named():
    ask = scripted_engine(family_tokenizer("qwen3"), f"<think>{CALL}", CALL * 2)
    message, _ = ask(messages=HELLO, tools=ADD)
    assert message == {"role": "assistant", "content": "", "reasoning_content": CALL}
    assert len(ask(messages=HELLO, tools=ADD, parallel_tool_calls=False)[0]["tool_calls"]) == 1

    tokenizer = family_tokenizer("lfm2")
    tokenizer.name_or_path = "some/model"
    ask = scripted_engine(tokenizer, "hi")
    refusal, _ = ask(messages=HELLO, tools=ADD)
    assert refusal.status == 400
    assert all(name in refusal.message for name in ("some/model", "tool_format"))
    assert ask(messages=HELLO)[0]["content"] == "hi"


@pytest.mark.parametrize("family", [name for name in TEMPLATES if "_v" not in name])
def test_a_call_in_a_users_format_is_shown_once_with_its_result(family, tmp_path):
    parser = "def parse(text): return [('add', {'a': 7531})] * ('<<7531>>' in text)"
    (tmp_path / "own.py").write_text(parser)
    tokenizer, tool_format = family_tokenizer(family), f"{tmp_path}/own.py:parse"
    ask = scripted_engine(tokenizer, "</think><<7531>>", "1", tool_format=tool_format)
    message, _ = ask(messages=HELLO, tools=ADD)
    _, prompt = ask(messages=result_of(message), tools=ADD)
    assert (prompt.count("7531"), prompt.count("the result")) == (1, 1)


def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(monkeypatch):
    tokenizer, lengths = tiny_tokenizer(), []
    ask, encode = scripted_engine(tokenizer, "fits", context=70_000), tokenizer.encode
    assert len(ask(messages=[{"role": "user", "content": "x" * 69_996}])[1]) > 69_996
    monkeypatch.setattr(
        tokenizer, "encode", lambda x, **k: lengths.append(len(x)) or encode(x, **k)
    )
    refusal, _ = ask(messages=[{"role": "user", "content": "word " * 1_400_000}])
    assert (refusal.status, refusal.code) == (400, "context_length_exceeded")
    assert 0 < sum(lengths) < 200_000


def test_responses_are_valid_streamed_or_not_and_can_be_continued(server, attempt, monkeypatch):
    say(monkeypatch, *[f"<think>Hm.</think>Wait.{CALL}"] * 2, "1")
    responses = client(attempt).responses
    tools = [{"type": "function", "name": "add", "parameters": {}, "strict": False}]
    asked = {"model": "m", "input": "hello", "instructions": "Be brief.", "tools": tools}
    body = post(f"{attempt.base_url}/responses", {**asked, "stream": True}).text
    event = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    parts = [event.validate_json(x[6:]) for x in body.splitlines() if x.startswith("data: ")]
    assert [part.sequence_number for part in parts] == list(range(len(parts)))
    with responses.stream(**asked) as stream:
        first = stream.get_final_response()
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "Wait.")
    assert (call.name, call.arguments) == ("add", '{"a": 1}')

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "one"}
    scores = ["message.output_text.logprobs"]
    last = responses.create(
        model="m", input=[result], previous_response_id=first.id, include=scores
    )
    assert [one.token for one in last.output[0].content[0].logprobs] == ["1", "</s>"]
    prompt = server.spans(attempt)[2].attributes["prompt_token_ids"]
    assert (last.usage.input_tokens, last.usage.output_tokens) == (len(prompt), 2)
    said = f"<s>hello|Wait.{CALL}|<tool_response>one</tool_response>|>"
    assert tiny_tokenizer().decode(prompt) == said
    monkeypatch.undo()
    cut = responses.create(model="m", input="hello", max_output_tokens=1, temperature=0)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_text_completions_take_the_prompt_as_it_is_and_train(server, attempt, tiny_path):
    own, ids = client(attempt), tiny_tokenizer().encode("ab")
    assert [model.id for model in own.models.list()] == [tiny_path, "main_llm"]
    assert own.models.retrieve(tiny_path).id == tiny_path
    asked = {"model": "m", "temperature": 0, "max_tokens": 3}
    one, other = own.completions.create(prompt=["ab", "cd"], logprobs=0, **asked).choices
    chunks = own.completions.create(prompt=ids, stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == one.text != other.text
    segment = TrajectoryAdapter().adapt(*server.finish(attempt)).segments[-1]
    assert list(segment.tokens[:-3]) == ids
    logits = tiny_model()(torch.tensor([segment.tokens])).logits[0, -4:-1]
    expected = logits.double().log_softmax(-1).amax(-1).tolist()
    assert one.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert segment.logprobs[-3:] == pytest.approx(expected, abs=1e-4)


def test_an_upstream_honours_what_our_models_refuse(server):
    scored = {"tokens": ["a"], "token_logprobs": [-0.5], "top_logprobs": [{"a": -0.5, "b": -1}]}
    text = {"text": "a", "logprobs": scored, "token_ids": [7], "prompt_token_ids": [1]}
    answer = completion("{}", logprobs={"content": [{"logprob": -1, "top_logprobs": [{"b": 1}]}]})
    with scripted_endpoint(lambda body: {"choices": [text]} if "prompt" in body else answer) as up:
        attempt = server.attempt(main_llm=LLM(model="m", endpoint=up.url))
        [choice] = client(attempt).completions.create(model="m", prompt="x", logprobs=2).choices
        assert (choice.text, choice.logprobs.top_logprobs) == ("a", scored["top_logprobs"])
        other = server.attempt(main_llm=LLM(model="m", endpoint=up.url))
        form = {"format": {"type": "json_schema", "name": "n", "schema": {}}}
        asked = {"input": "hello", "text": form, "top_logprobs": 1, "store": False, "top_p": 0.5}
        [part] = post(f"{other.base_url}/responses", asked).json()["output"][0]["content"]
    assert part["logprobs"] == answer["choices"][0]["logprobs"]["content"]
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}}
    sent = {"model": "m", "messages": HELLO, "response_format": form, "top_logprobs": 1}
    assert up.requests[1][1] == {**sent, "top_p": 0.5, "logprobs": True, "return_token_ids": True}
    [segment] = TrajectoryAdapter().adapt(*server.finish(attempt)).segments
    assert (segment.tokens, segment.logprobs) == ((1, 7), (0, -0.5))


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


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, {"message": "slow down", "code": "rate_limit_exceeded", "type": "tokens"}),
        (400, {"message": "too long", "code": "context_length_exceeded", "param": "messages"}),
        (400, {"message": "unknown model", "code": "model_not_found"}),
        (400, {"message": "roles must alternate", "code": 400}),
    ],
)
def test_an_upstreams_error_is_passed_on_and_not_retried(server, status, error):
    with scripted_endpoint(lambda _: (status, {"error": error}, {"Retry-After": "7"})) as upstream:
        response = chat(server.attempt(main_llm=LLM(model="m", endpoint=upstream.url)))
    assert (response.status_code, response.headers["Retry-After"]) == (status, "7")
    assert {**error, "message": ""}.items() <= {**response.json()["error"], "message": ""}.items()
    assert len(upstream.requests) == 1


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
        (chat(attempt, logprobs=True, top_logprobs=2), 400, "top_logprobs: a model that"),
        (chat(attempt, response_format={"type": "json_object"}), 400, "response_format: a model"),
        (post(f"{url}/completions", {"prompt": "a", "logprobs": 2}), 400, "must be 0"),
        (post(f"{url}/completions", {"prompt": [10**6]}), 400, "no token 1000000"),
        (post(f"{url}/completions", {"prompt": "a", "echo": True}), 400, "echo"),
        (post(f"{url}/responses", {"input": "a", "tools": [{"type": "mcp"}]}), 400, "functions"),
        (post(f"{url}/responses", {"input": [{"type": "function_call"}]}), 400, "'name'"),
        (post(f"{url}/responses", {"input": "a", "conversation": "c"}), 400, "conversation"),
        (post(f"{url}/responses", {"previous_response_id": "r"}), 400, "no response 'r'"),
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
    with pytest.warns(UserWarning, match="presence_penalty has no effect"):
        assert chat(attempt, presence_penalty=1).status_code == 200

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

        routes = ("chat/completions", "responses", "completions", "reward", "traces")
        assert httpx.get(f"{attempt.base_url}/models", verify=False).status_code == 401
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
