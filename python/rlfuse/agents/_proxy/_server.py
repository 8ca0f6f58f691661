"""The proxy's three HTTP routes. A chat call goes to its model, and is recorded."""

import asyncio
import hmac
import json
import socket
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import anyio
import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from rlfuse.agents._otel import spans_from_otlp
from rlfuse.agents._proxy._engine import LocalModel
from rlfuse.agents._proxy._protocol import (
    TRAINING,
    ChatAnswer,
    ChatChoice,
    ChatRequest,
    Refusal,
    RewardReport,
    events,
    parse,
    run_ended,
)
from rlfuse.agents._records import (
    CHAT_SPAN,
    LLM,
    Resources,
    Rollout,
    Span,
    llms_in,
    main_llm_name,
    reward_span,
)
from rlfuse.agents._store import Store

ATTEMPT_PATH = "/rollout/{rollout_id}/attempt/{attempt_id}/v1"
AGENT_HEADER = "X-Agent-Name"
_PROTOBUF = "application/x-protobuf"

_Result = TypeVar("_Result")
_TIMEOUT = httpx.Timeout(600, connect=30)
_ERROR_CHARS = 1000
# vLLM honours both. OpenAI refuses the first, and some of its models the second.
_EXTRA_FIELDS: tuple[dict[str, Any], ...] = (
    {"return_token_ids": True, "logprobs": True},
    {"logprobs": True},
    {},
)


@dataclass(frozen=True, kw_only=True)
class Routes:
    store: Store
    router: "Router"
    api_key: str | None
    max_request_bytes: int

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refuse, 404: _no_route})
        app.add_route(f"{ATTEMPT_PATH}/chat/completions", self._chat, ["POST"])
        app.add_route(f"{ATTEMPT_PATH}/reward", self._reward, ["POST"])
        app.add_route(f"{ATTEMPT_PATH}/traces", self._traces, ["POST"])
        return app

    async def _chat(self, request: Request) -> Response:
        rollout, body = await self._admit(request)
        asked = parse(ChatRequest, body)
        answering = self.router.chat(rollout, asked, request.headers.get(AGENT_HEADER))
        answer = (await _while_connected(request, answering)).as_asked(asked)
        if asked.stream:
            return Response("".join(events(answer, asked)), media_type="text/event-stream")
        return Response(json.dumps(answer), media_type="application/json")

    async def _reward(self, request: Request) -> Response:
        _, body = await self._admit(request)
        reward = float(parse(RewardReport, body).reward)
        await self._record(reward_span(**request.path_params, reward=reward))
        return Response("{}", media_type="application/json")

    async def _traces(self, request: Request) -> Response:
        _, body = await self._admit(request)
        if not request.headers.get("Content-Type", "").startswith(_PROTOBUF):
            raise Refusal(415, f"send traces as {_PROTOBUF}, which is OTLP's http/protobuf")
        try:
            spans = spans_from_otlp(body, **request.path_params)
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        for span in spans:
            await self._record(span)
        return Response(media_type=_PROTOBUF)

    async def _record(self, span: Span) -> None:
        if await self.store.add_span(span) is None:
            raise _attempt_ended()

    async def _admit(self, request: Request) -> tuple[Rollout, bytes]:
        given = request.headers.get("Authorization", "").encode()
        if self.api_key and not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")
        body = await self._body(request)
        try:
            rollout = self.store._active(**request.path_params)
        except ValueError as error:
            raise Refusal(404, str(error)) from None
        if rollout is None:
            raise _attempt_ended()
        return rollout, body

    async def _body(self, request: Request) -> bytes:
        limit, body = self.max_request_bytes, bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    break
            if len(body) <= limit and request.headers.get("Content-Encoding") in (
                "gzip",
                "deflate",
            ):
                body = bytearray(
                    zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
                )
        except (ClientDisconnect, zlib.error) as error:
            raise Refusal(400, f"the body can't be read: {error!r}") from None
        if len(body) > limit:
            raise Refusal(413, f"the request is larger than max_request_bytes={limit}")
        return bytes(body)


@asynccontextmanager
async def serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=120,  # longer than clients keep theirs, or a request may meet the close
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        with anyio.CancelScope(shield=True):
            await task


async def _while_connected(request: Request, work: Awaitable[_Result]) -> _Result:
    """An answer that the agent gave up on played no part in its reward, so it isn't recorded."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal(400, "the client has left")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _refuse(_: Request, refusal: Refusal) -> Response:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"message": refusal.message, "type": kind, "code": refusal.code, "param": None}
    return Response(json.dumps({"error": error}), refusal.status, media_type="application/json")


async def _no_route(request: Request, _: Exception) -> Response:
    served = f"{ATTEMPT_PATH} serves /chat/completions, /reward and /traces"
    return await _refuse(request, Refusal(404, f"no such route; {served}"))


class Router:
    def __init__(self, store: Store, tool_format: str) -> None:
        self.policy: Callable[[Rollout, ChatRequest], Awaitable[ChatAnswer]] | None = None
        self._store = store
        self._tool_format = tool_format
        self._upstreams = _Upstreams()
        self._local: dict[str, LocalModel] = {}

    async def aclose(self) -> None:
        await self._upstreams.close()
        for model in self._local.values():
            model.close()

    async def load(self, llm: LLM) -> None:
        if llm.endpoint is None:
            await self._local_model(llm).loaded()

    async def complete(self, llm: LLM, request: ChatRequest) -> ChatAnswer:
        request = request.with_defaults(llm.sampling_parameters)
        if llm.endpoint is None:
            return await self._local_model(llm).complete(request)
        return await self._upstreams.complete(llm, request)

    async def chat(self, rollout: Rollout, request: ChatRequest, agent: str | None) -> ChatAnswer:
        """Answer a call of the rollout's active attempt. The span is stored before it returns."""
        assert rollout.attempt is not None
        resources = await self._store.get_resources(rollout)
        name, main = _choose(resources, request.model), main_llm_name(resources)
        asked = request.plain()
        attributes = {"resource": name, "main": name == main, "agent": agent or request.user}
        attributes |= {"messages": asked["messages"], "tools": request.tools}
        span = Span(
            rollout_id=rollout.rollout_id,
            attempt_id=rollout.attempt.attempt_id,
            name=CHAT_SPAN,
            attributes=attributes,
            start_time=time.time(),
        )
        try:
            if name == main and rollout.metadata.get(TRAINING):
                if self.policy is None:
                    raise run_ended()
                answer = await self.policy(rollout, request)
            else:
                answer = await self.complete(resources[name], request)
        except Refusal as refusal:
            await self._store.add_span(replace(span, error=refusal.message))
            raise
        choices = [_choice_attributes(choice) for choice in answer.choices]
        attributes |= {"prompt_token_ids": answer.prompt_token_ids, "choices": choices}
        if await self._store.add_span(replace(span, attributes=attributes)) is None:
            raise _attempt_ended()
        return answer

    def _local_model(self, llm: LLM) -> LocalModel:
        if llm.model not in self._local:
            self._local[llm.model] = LocalModel(
                llm.model, self._tool_format, lambda: len(self._store._active_attempts())
            )
        return self._local[llm.model]


def _attempt_ended() -> Refusal:
    """Not 409, which OpenAI's clients retry."""
    return Refusal(410, "this attempt has ended; each has its own URL, so a client can't be kept")


def _choose(resources: Resources, model: str) -> str:
    """By resource name, then by model name. Any other goes to the main model."""
    llms, main = llms_in(resources), main_llm_name(resources)
    matching = [name for name, llm in llms.items() if llm.model == model]
    if model in llms:
        return model
    if matching and main not in matching:
        return matching[0]
    if main is None:
        known = f"its models are {', '.join(llms)}" if llms else "give the Trainer an LLM resource"
        raise Refusal(404, f"this rollout has no model {model!r}; {known}", "model_not_found")
    return main


def _choice_attributes(choice: ChatChoice) -> dict[str, Any]:
    scored = choice.logprobs.content if choice.logprobs else None
    return {
        "message": choice.message.plain(),
        "finish_reason": choice.finish_reason,
        "token_ids": choice.token_ids,
        "logprobs": None if scored is None else [token.logprob for token in scored],
        **({"support": choice._support.to_json()} if choice._support else {}),
    }


class _Upstreams:
    def __init__(self) -> None:
        self._client = httpx.AsyncClient(timeout=_TIMEOUT, limits=httpx.Limits())
        self._accepted: dict[tuple[str | None, str], int] = {}  # places in _EXTRA_FIELDS

    async def close(self) -> None:
        await self._client.aclose()

    async def complete(self, llm: LLM, request: ChatRequest) -> ChatAnswer:
        """Ask for token ids and log-probs, unless this model has refused them before."""
        body = request.model_dump(exclude_unset=True, exclude={"stream", "stream_options"})
        for place in range(self._accepted.get((llm.endpoint, llm.model), 0), len(_EXTRA_FIELDS)):
            response = await self._post(llm, {**body, **_EXTRA_FIELDS[place], "model": llm.model})
            if response.is_success:
                self._accepted[llm.endpoint, llm.model] = place
                return _read(llm, response)
            if response.status_code not in (400, 403, 422):
                break
        status = response.status_code if response.is_error else 502
        text = response.text.replace(llm.api_key, "...") if llm.api_key else response.text
        raise Refusal(
            status, f"{llm.endpoint} answered {response.status_code}: {text[:_ERROR_CHARS]}"
        )

    async def _post(self, llm: LLM, body: dict[str, Any]) -> httpx.Response:
        headers = {"Content-Type": "application/json"}
        if llm.api_key:
            headers["Authorization"] = f"Bearer {llm.api_key}"
        url = f"{llm.endpoint}".rstrip("/") + "/chat/completions"
        try:
            return await self._client.post(url, content=json.dumps(body), headers=headers)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Refusal(502, f"{llm.endpoint} didn't answer: {type(error).__name__}") from None


def _read(llm: LLM, response: httpx.Response) -> ChatAnswer:
    try:
        return parse(ChatAnswer, response.content)
    except Refusal as error:
        raise Refusal(502, f"{llm.endpoint} gave no chat completion: {error}") from None
