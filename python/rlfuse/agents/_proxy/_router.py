"""Send a call to its model, which is the policy, a local model or an upstream, and record it."""

import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx

from rlfuse.agents._proxy._engine import LocalModel
from rlfuse.agents._proxy._protocol import (
    TRAINING,
    ChatAnswer,
    ChatChoice,
    ModelRequest,
    Refusal,
    TextAnswer,
    TextRequest,
    attempt_ended,
    parse,
    run_ended,
)
from rlfuse.agents._records import CHAT_SPAN, LLM, Resources, Rollout, Span, llms_in, main_llm_name
from rlfuse.agents._store import Store

_TIMEOUT = httpx.Timeout(600, connect=30)
_ERROR_CHARS = 1000
_RETRY_HEADERS = ("Retry-After", "Retry-After-Ms", "X-Should-Retry")  # what OpenAI's clients read
_UNKNOWN_FIELD = re.compile(r"unknown|unrecogni[sz]ed|extra (input|field)", re.IGNORECASE)


class Router:
    def __init__(self, store: Store, tool_format: str) -> None:
        self.policy: Callable[[Rollout, ModelRequest], Awaitable[ChatAnswer]] | None = None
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

    async def complete(self, llm: LLM, request: ModelRequest) -> ChatAnswer:
        request = request.with_defaults(llm.sampling_parameters)
        if llm.endpoint is None:
            return await self._local_model(llm).complete(request)
        return await self._upstreams.complete(llm, request)

    async def answer(
        self,
        rollout: Rollout,
        request: ModelRequest,
        agent: str | None,
        more: Mapping[str, Any] | None = None,
    ) -> ChatAnswer:
        """Answer a call of the rollout's active attempt. Its span also gets `more` attributes."""
        assert rollout.attempt is not None
        resources = await self._store.get_resources(rollout)
        name, main = _choose(resources, request.model), main_llm_name(resources)
        attributes = {"resource": name, "main": name == main, "agent": agent or request.user}
        attributes |= {**request.conversation(), **(more or {})}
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
            raise attempt_ended()
        return answer

    def _local_model(self, llm: LLM) -> LocalModel:
        if llm.model not in self._local:
            self._local[llm.model] = LocalModel(
                llm.model, self._tool_format, lambda: len(self._store._active_attempts())
            )
        return self._local[llm.model]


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
        self._accepted: dict[tuple[str | None, str, str], list[str]] = {}  # of the added fields

    async def close(self) -> None:
        await self._client.aclose()

    async def complete(self, llm: LLM, request: ModelRequest) -> ChatAnswer:
        """Ask for token ids and log-probs too, unless this model refuses them.

        vLLM gives both. OpenAI refuses the first, and some of its models the second.
        """
        body = request.model_dump(exclude_unset=True, exclude={"stream", "stream_options"})
        is_text, key = isinstance(request, TextRequest), (llm.endpoint, llm.model, request.route)
        wanted = {"return_token_ids": True, "logprobs": 0 if is_text else True}
        names = list(self._accepted.get(key, wanted))
        while True:
            added = {name: wanted[name] for name in names if not body.get(name)}
            response = await self._post(llm, request.route, {**body, **added, "model": llm.model})
            if response.is_success:
                self._accepted[key] = names
                return _read(llm, response, is_text)
            refusal = _refusal(llm, response)
            if (name := _blamed(refusal, list(added), key in self._accepted)) is None:
                raise refusal
            names.remove(name)

    async def _post(self, llm: LLM, route: str, body: dict[str, Any]) -> httpx.Response:
        headers = {"Content-Type": "application/json"}
        if llm.api_key:
            headers["Authorization"] = f"Bearer {llm.api_key}"
        url = f"{llm.endpoint}".rstrip("/") + f"/{route}"
        try:
            return await self._client.post(url, content=json.dumps(body), headers=headers)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Refusal(502, f"{llm.endpoint} didn't answer: {type(error).__name__}") from None


def _read(llm: LLM, response: httpx.Response, is_text: bool) -> ChatAnswer:
    try:
        if is_text:
            return parse(TextAnswer, response.content).as_chat()
        return parse(ChatAnswer, response.content)
    except Refusal as error:
        kind = "text" if is_text else "chat"
        raise Refusal(502, f"{llm.endpoint} gave no {kind} completion: {error}") from None


def _refusal(llm: LLM, response: httpx.Response) -> Refusal:
    """Keep what clients act on: the status, the error's code and when to try again."""
    text = response.text.replace(llm.api_key, "...") if llm.api_key else response.text
    error: dict[str, Any] = {}
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        whole = json.loads(text)
        error = {k: v for k, v in whole.get("error", whole).items() if isinstance(v, str | int)}
    headers = {name: response.headers.get(name, "") for name in _RETRY_HEADERS}
    return Refusal(
        response.status_code if response.is_error else 502,
        f"{llm.endpoint} answered {response.status_code}: {text[:_ERROR_CHARS]}",
        error.get("code"),
        {name: error[name] for name in ("type", "param") if name in error},
        {name: value for name, value in headers.items() if re.fullmatch("[ -~]+", value)},
    )


def _blamed(refusal: Refusal, added: list[str], has_answered: bool) -> str | None:
    """Return the field of ours that it is about, if any. Anything else would fail again."""
    if refusal.status not in (400, 403, 422) or not added:
        return None
    if param := refusal.details.get("param"):
        return param if param in added else None
    named = [name for name in added if re.search(rf"\b{name}\b", refusal.message)]
    if named or has_answered:
        return next(iter(named), None)
    is_vague = refusal.code in (None, refusal.status) and _UNKNOWN_FIELD.search(refusal.message)
    return added[0] if is_vague else None
