"""Chat completions from another server."""

import json
from typing import Any

import httpx

from rlfuse.agents._resources import LLM
from rlfuse.agents._wire import ChatAnswer, ChatRequest, Refusal, parse

_TIMEOUT = httpx.Timeout(600, connect=30)
_ERROR_CHARS = 1000
# vLLM honours both. OpenAI refuses the first, and some of its models the second.
_WISHES: tuple[dict[str, Any], ...] = (
    {"return_token_ids": True, "logprobs": True},
    {"logprobs": True},
    {},
)


class Upstreams:
    def __init__(self) -> None:
        self._client = httpx.AsyncClient(timeout=_TIMEOUT, limits=httpx.Limits())
        self._accepted: dict[tuple[str | None, str], int] = {}  # places in _WISHES

    async def close(self) -> None:
        await self._client.aclose()

    async def complete(self, llm: LLM, request: ChatRequest) -> ChatAnswer:
        """Ask for token ids and log-probs, unless this model has refused them before."""
        body = request.model_dump(exclude_unset=True, exclude={"stream", "stream_options"})
        for place in range(self._accepted.get((llm.endpoint, llm.model), 0), len(_WISHES)):
            response = await self._post(llm, {**body, **_WISHES[place], "model": llm.model})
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
