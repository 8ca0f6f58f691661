"""OpenAI's chat and text completions, as far as the proxy reads them. Other fields pass through."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from rlfuse.rollout import Support

TRAINING = "rlfuse.training"  # in the metadata of a rollout whose main model is the policy
_LIMITS = ("max_tokens", "max_completion_tokens")


class Refusal(Exception):
    """An error for the agent, with its HTTP status."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | int | None = None,
        details: Mapping[str, Any] | None = None,  # the error's other fields
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, code, details, headers)
        self.status, self.message, self.code = status, message, code
        self.details, self.headers = details or {}, headers or {}

    def __str__(self) -> str:
        return self.message


def run_ended() -> Refusal:
    return Refusal(410, "the training run that queued this rollout has ended")


def attempt_ended() -> Refusal:
    """Not 409, which OpenAI's clients retry."""
    return Refusal(410, "this attempt has ended; each has its own URL, so a client can't be kept")


class PassThrough(BaseModel):
    model_config = ConfigDict(extra="allow")

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class ChatFunction(PassThrough):
    name: str
    arguments: Any = None


class ChatToolCall(PassThrough):
    function: ChatFunction | None = None


class ChatMessage(PassThrough):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ChatToolCall] | None = None

    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(str(part.get("text", "")) for part in self.content)
        return self.content or ""


_Stop = Annotated[str, Field(max_length=1000)]


class ModelRequest(PassThrough):
    """What chat and text completions have in common."""

    route: ClassVar[str]

    model: str = ""
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: int | None = Field(None, ge=1, le=128)
    seed: int | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in self.plain().items() if value is not None}
        if any(name in given for name in _LIMITS):
            defaults = {name: value for name, value in defaults.items() if name not in _LIMITS}
        return parse(type(self), json.dumps({**defaults, **given}))

    def conversation(self) -> dict[str, Any]:
        """Return its `messages` and `tools`, as a span has them."""
        raise NotImplementedError


class ChatRequest(ModelRequest):
    route = "chat/completions"

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)

    def conversation(self) -> dict[str, Any]:
        return {"messages": [message.plain() for message in self.messages], "tools": self.tools}


_Tokens = Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1)]


class TextRequest(ModelRequest):
    route = "completions"

    prompt: str | _Tokens | Annotated[list[str | _Tokens], Field(min_length=1, max_length=128)]
    logprobs: int | None = Field(None, ge=0)  # how many alternatives come with each token's
    echo: bool | None = None

    def split(self) -> list["TextRequest"]:
        """Return one request for each prompt."""
        if self.echo:
            raise Refusal(400, "echo: the proxy records an answer apart from its prompt")
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self]
        return [self.model_copy(update={"prompt": one}) for one in self.prompt]

    def conversation(self) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": str(self.prompt)}], "tools": None}


class TokenLogprob(PassThrough):
    logprob: float


class ChoiceLogprobs(PassThrough):
    content: list[TokenLogprob] | None = None


class ChatChoice(PassThrough):
    message: ChatMessage
    finish_reason: str | None = None
    logprobs: ChoiceLogprobs | None = None
    token_ids: list[int] | None = None
    _support: Support | None = None  # for the learner alone: pydantic neither parses nor dumps it


class ChatAnswer(PassThrough):
    """Token ids lie where vLLM puts them."""

    choices: list[ChatChoice] = Field(min_length=1)
    prompt_token_ids: list[int] | None = None

    def count(self, name: str) -> int:
        """Return a number of its `usage`."""
        return (getattr(self, "usage", None) or {}).get(name) or 0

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


class _TextLogprobs(PassThrough):
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[Any] | None = None


class _TextChoice(PassThrough):
    text: str
    finish_reason: str | None = None
    logprobs: _TextLogprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class TextAnswer(PassThrough):
    """An upstream's. Within the proxy, every answer is a `ChatAnswer`."""

    choices: list[_TextChoice] = Field(min_length=1)

    def as_chat(self) -> ChatAnswer:
        choices = []
        for choice in self.choices:
            scored = choice.logprobs or _TextLogprobs()
            rows = zip_longest(scored.token_logprobs, scored.tokens, scored.top_logprobs or ())
            tokens = [
                {"logprob": logprob, "token": token, "top_logprobs": others}
                for logprob, token, others in rows
                if logprob is not None
            ]
            choices.append(
                {
                    "message": {"role": "assistant", "content": choice.text},
                    "finish_reason": choice.finish_reason,
                    "logprobs": {"content": tokens or None},
                    "token_ids": choice.token_ids,
                }
            )
        prompt = self.choices[0].prompt_token_ids
        return ChatAnswer.model_validate(
            {**self.plain(), "choices": choices, "prompt_token_ids": prompt}
        )


def text_completion(answers: Sequence[ChatAnswer], request: TextRequest) -> dict[str, Any]:
    """The answers to the request's prompts as one."""
    choices: list[dict[str, Any]] = []
    for answer in answers:
        for choice in answer.choices:
            one: dict[str, Any] = {"index": len(choices), "text": choice.message.content}
            one |= {"finish_reason": choice.finish_reason, "logprobs": None}
            if request.logprobs is not None and choice.logprobs:
                tokens = [token.plain() for token in choice.logprobs.content or ()]
                one["logprobs"] = {
                    "tokens": [token["token"] for token in tokens],
                    "token_logprobs": [token["logprob"] for token in tokens],
                    "top_logprobs": [token["top_logprobs"] or {} for token in tokens],
                }
            if request.return_token_ids:
                one |= {"token_ids": choice.token_ids, "prompt_token_ids": answer.prompt_token_ids}
            choices.append(one)
    counts = ("prompt_tokens", "completion_tokens", "total_tokens")
    return {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": choices,
        "usage": {name: sum(answer.count(name) for answer in answers) for name in counts},
    }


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


def events(answer: Mapping[str, Any], request: ModelRequest) -> Iterator[str]:
    """A finished answer as a stream of server-sent events."""
    head = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
    choices = answer["choices"]
    if isinstance(request, ChatRequest):
        head["object"] = "chat.completion.chunk"
        choices = [part for pair in enumerate(choices) for part in _deltas(*pair)]
    chunks: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": answer.get("usage")})
    for chunk in chunks:
        yield f"data: {json.dumps({**head, **chunk})}\n\n"
    yield "data: [DONE]\n\n"


def _deltas(index: int, choice: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    delta = dict(choice["message"])
    if calls := delta.pop("tool_calls", None):
        delta["tool_calls"] = [{**call, "index": place} for place, call in enumerate(calls)]
    rest = {name: value for name, value in choice.items() if name != "message"}
    yield {**rest, "index": index, "delta": delta, "finish_reason": None}
    yield {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}
