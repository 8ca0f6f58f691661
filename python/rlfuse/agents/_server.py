"""The proxy's three HTTP routes."""

import asyncio
import hmac
import json
import socket
import zlib
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import anyio
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from rlfuse.agents._otel import spans_from_otlp
from rlfuse.agents._records import Rollout, Span, reward_span
from rlfuse.agents._router import Router, ended
from rlfuse.agents._store import Store
from rlfuse.agents._wire import ChatRequest, Refusal, RewardReport, events, parse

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
            raise ended()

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
            raise ended()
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
