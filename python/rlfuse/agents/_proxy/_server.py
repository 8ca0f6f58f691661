"""The proxy's HTTP routes."""

import asyncio
import hmac
import json
import socket
import zlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from rlfuse.agents._otel import PROCESS_HEADER, spans_from_otlp
from rlfuse.agents._proxy._protocol import (
    ChatRequest,
    Refusal,
    RewardReport,
    TextRequest,
    attempt_ended,
    events,
    parse,
    text_completion,
)
from rlfuse.agents._proxy._responses import ResponsesRequest, new_id, response_events
from rlfuse.agents._proxy._router import Router
from rlfuse.agents._records import MAIN_LLM, Attempt, Rollout, Span, llms_in, reward_span
from rlfuse.agents._store import Store

ATTEMPT_PATH = "/rollout/{rollout_id}/attempt/{attempt_id}/v1"
AGENT_HEADER = "X-Agent-Name"
_PROTOBUF = "application/x-protobuf"

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Routes:
    store: Store
    router: Router
    api_key: str | None
    max_request_bytes: int
    latest_attempts: Mapping[str, Attempt] = field(default_factory=dict)  # by agents' process

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refuse, 404: _no_route})
        app.add_route(f"{ATTEMPT_PATH}/chat/completions", self._chat, ["POST"])
        app.add_route(f"{ATTEMPT_PATH}/responses", self._responses, ["POST"])
        app.add_route(f"{ATTEMPT_PATH}/completions", self._text, ["POST"])
        app.add_route(f"{ATTEMPT_PATH}/models", self._models, ["GET"])
        app.add_route(f"{ATTEMPT_PATH}/models/{{model:path}}", self._models, ["GET"])
        app.add_route(f"{ATTEMPT_PATH}/reward", self._reward, ["POST"])
        app.add_route(f"{ATTEMPT_PATH}/traces", self._traces, ["POST"])
        return app

    async def _chat(self, request: Request) -> Response:
        rollout, body = await self._admit(request)
        asked = parse(ChatRequest, body)
        answering = self.router.answer(rollout, asked, request.headers.get(AGENT_HEADER))
        answer = (await _while_connected(request, answering)).as_asked(asked)
        return _stream(events(answer, asked)) if asked.stream else _json(answer)

    async def _responses(self, request: Request) -> Response:
        rollout, body = await self._admit(request)
        given, response_id, earlier = parse(ResponsesRequest, body), new_id("resp"), []
        if given.previous_response_id is not None:
            earlier = await self.store.query_spans(rollout.rollout_id, "latest")
        asked, more = given.as_chat(earlier), given.span_attributes(response_id)
        answering = self.router.answer(rollout, asked, request.headers.get(AGENT_HEADER), more)
        answer = given.response(await _while_connected(request, answering), asked, response_id)
        return _stream(response_events(answer)) if getattr(given, "stream", None) else _json(answer)

    async def _text(self, request: Request) -> Response:
        rollout, body = await self._admit(request)
        asked, agent = parse(TextRequest, body), request.headers.get(AGENT_HEADER)
        calls = [
            asyncio.create_task(self.router.answer(rollout, one, agent)) for one in asked.split()
        ]
        try:
            answer = text_completion(await _while_connected(request, asyncio.gather(*calls)), asked)
        finally:
            for call in calls:
                call.cancel()
        return _stream(events(answer, asked)) if asked.stream else _json(answer)

    async def _models(self, request: Request) -> Response:
        """Any name is answered, so any can be looked up. The list has those that pick a model."""
        rollout, _ = await self._admit(request)
        facts = {"object": "model", "created": int(rollout.start_time), "owned_by": "rlfuse"}
        if name := request.path_params.get("model"):
            return _json({"id": name, **facts})
        llms = llms_in(await self.store.get_resources(rollout))
        main_first = sorted(llms, key=lambda name: name != MAIN_LLM)
        names = dict.fromkeys([*(llms[name].model for name in main_first), *main_first])
        return _json({"object": "list", "data": [{"id": name, **facts} for name in names]})

    async def _reward(self, request: Request) -> Response:
        _, body = await self._admit(request)
        reward = float(parse(RewardReport, body).reward)
        await self._record(reward_span(**request.path_params, reward=reward))
        return _json({})

    async def _traces(self, request: Request) -> Response:
        """An exporter keeps the URL of the attempt that made it, so its process decides."""
        ids = dict(request.path_params)
        since = 0.0
        latest = self.latest_attempts.get(request.headers.get(PROCESS_HEADER, ""))
        if latest is not None and latest.attempt_id != ids["attempt_id"]:
            ids = {"rollout_id": latest.rollout_id, "attempt_id": latest.attempt_id}
            since = latest.start_time  # a batch may still hold an earlier attempt's
        _, body = await self._admit(request, ids)
        if not request.headers.get("Content-Type", "").startswith(_PROTOBUF):
            raise Refusal(415, f"send traces as {_PROTOBUF}, which is OTLP's http/protobuf")
        try:
            spans = spans_from_otlp(body, **ids)
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        for span in spans:
            if (span.end_time or 0.0) >= since:
                await self._record(span)
        return Response(media_type=_PROTOBUF)

    async def _record(self, span: Span) -> None:
        if await self.store.add_span(span) is None:
            raise attempt_ended()

    async def _admit(
        self, request: Request, ids: Mapping[str, str] | None = None
    ) -> tuple[Rollout, bytes]:
        given = request.headers.get("Authorization", "").encode()
        if self.api_key and not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")
        body, ids = await self._body(request), ids or request.path_params
        try:
            rollout = self.store._active(ids["rollout_id"], ids["attempt_id"])
        except ValueError as error:
            raise Refusal(404, str(error)) from None
        if rollout is None:
            raise attempt_ended()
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


def _json(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, media_type="application/json")


def _stream(parts: Iterable[str]) -> Response:
    return Response("".join(parts), media_type="text/event-stream")


async def _refuse(_: Request, refusal: Refusal) -> Response:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"message": refusal.message, "type": kind, "code": refusal.code, "param": None}
    return _json({"error": {**error, **refusal.details}}, refusal.status, refusal.headers)


async def _no_route(request: Request, _: Exception) -> Response:
    served = "/chat/completions, /responses, /completions, /models, /reward and /traces"
    return await _refuse(request, Refusal(404, f"no such route; {ATTEMPT_PATH} serves {served}"))
