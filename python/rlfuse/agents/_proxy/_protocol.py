"""OpenAI's chat protocol, as far as the proxy reads it. Other fields pass through."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from rlfuse.rollout import Support

TRAINING = "rlfuse.training"  # in the metadata of a rollout whose main model is the policy
_LIMITS = ("max_tokens", "max_completion_tokens")


class Refusal(Exception):
    """An error for the agent, with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message, code)
        self.status, self.message, self.code = status, message, code

    def __str__(self) -> str:
        return self.message


def run_ended() -> Refusal:
    return Refusal(410, "the training run that queued this rollout has ended")


class _PassThrough(BaseModel):
    model_config = ConfigDict(extra="allow")

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class ChatFunction(_PassThrough):
    name: str
    arguments: Any = None


class ChatToolCall(_PassThrough):
    function: ChatFunction | None = None


class ChatMessage(_PassThrough):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ChatToolCall] | None = None


_Stop = Annotated[str, Field(max_length=1000)]


class ChatRequest(_PassThrough):
    model: str = ""
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: int | None = Field(None, ge=1, le=128)
    seed: int | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ChatRequest":
        given = {name: value for name, value in self.plain().items() if value is not None}
        if any(name in given for name in _LIMITS):
            defaults = {name: value for name, value in defaults.items() if name not in _LIMITS}
        return parse(ChatRequest, json.dumps({**defaults, **given}))


class TokenLogprob(_PassThrough):
    logprob: float


class ChoiceLogprobs(_PassThrough):
    content: list[TokenLogprob] | None = None


class ChatChoice(_PassThrough):
    message: ChatMessage
    finish_reason: str | None = None
    logprobs: ChoiceLogprobs | None = None
    token_ids: list[int] | None = None
    _support: Support | None = None  # for the learner alone: pydantic neither parses nor dumps it


class ChatAnswer(_PassThrough):
    """Token ids lie where vLLM puts them."""

    choices: list[ChatChoice] = Field(min_length=1)
    prompt_token_ids: list[int] | None = None

    def as_asked(self, request: ChatRequest) -> dict[str, Any]:
        """Leave out what only the proxy asked for."""
        answer = self.plain()
        for choice in answer["choices"]:
            if not request.logprobs:
                choice["logprobs"] = None
            if not request.return_token_ids:
                choice.pop("token_ids", None)
        if not request.return_token_ids:
            answer.pop("prompt_token_ids", None)
        return answer


class RewardReport(BaseModel):
    reward: Annotated[float, Field(strict=True, allow_inf_nan=False)] | StrictBool


_Model = TypeVar("_Model", bound=BaseModel)


def parse(model: type[_Model], body: str | bytes) -> _Model:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        raise Refusal(400, f"{place}: {first['msg']}") from None


def events(answer: Mapping[str, Any], request: ChatRequest) -> Iterator[str]:
    """A finished answer as a stream of server-sent events."""
    head = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    chunks: list[dict[str, Any]] = []
    for index, choice in enumerate(answer["choices"]):
        delta = dict(choice["message"])
        if calls := delta.pop("tool_calls", None):
            delta["tool_calls"] = [{**call, "index": place} for place, call in enumerate(calls)]
        rest = {name: value for name, value in choice.items() if name != "message"}
        last = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}
        chunks.append(
            {"choices": [{**rest, "index": index, "delta": delta, "finish_reason": None}]}
        )
        chunks.append({"choices": [last]})
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": answer.get("usage")})
    for chunk in chunks:
        yield f"data: {json.dumps({**head, **chunk})}\n\n"
    yield "data: [DONE]\n\n"
