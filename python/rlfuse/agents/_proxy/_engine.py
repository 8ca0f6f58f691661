"""Answers from a sampler: the policy's, or that of a model which the proxy loads."""

import asyncio
import hashlib
import json
import logging
import random
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from rlfuse._user_code import describe_error, is_spec
from rlfuse.agents._proxy._protocol import (
    ChatAnswer,
    ChatMessage,
    ChatRequest,
    ModelRequest,
    Refusal,
    TextRequest,
)
from rlfuse.config import ModelSection, RolloutSection
from rlfuse.rollout import (
    Batcher,
    BatcherClosedError,
    BatchFailedError,
    Chat,
    Completion,
    Prompt,
    Reply,
    ReplyParser,
    Sampler,
    Sampling,
    context_length,
    find_parser,
    locate_model,
    make_sampler,
    sample_together,
)

DEFAULT_MAX_TOKENS = 1024
_UNBOUNDED_CONTEXT = 1 << 20  # for a model that states no limit
_GREEDY_BELOW = 1e-4  # dividing logits by less could overflow
_CHUNK_CHARS = 1 << 15
_WITHOUT_EFFECT = ("frequency_penalty", "presence_penalty", "logit_bias")


@dataclass(frozen=True, kw_only=True)
class ChatCall:
    request: ModelRequest
    seed: int
    sampling: Sampling | None = None  # a run's, in place of the request's


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    context: int | None  # the most tokens of a prompt and its answer
    tool_format: str
    max_prompt_tokens: int | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class _ToolChat:
    """How conversations with one set of tools are written for the model, and its replies read."""

    def __init__(self, sampler: Sampler, chat_format: ChatFormat, tools: str) -> None:
        self._sampler = sampler
        self._chat = Chat(
            sampler.tokenizer,
            tools=json.loads(tools),
            tool_format=chat_format.tool_format,
            template_kwargs=chat_format.template_kwargs,
        )

    @cached_property
    def parser(self) -> ReplyParser:
        return ReplyParser(self._sampler.tokenizer, self._sampler.end_ids, self._chat)

    def text(self, given: Sequence[ChatMessage]) -> str:
        names: dict[Any, str] = {}
        messages = [_for_template(message) for message in given]
        for message in messages:
            if message["role"] == "tool" and message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
            for call in message.get("tool_calls") or ():
                names[call.get("id")] = call["function"]["name"]
            if message.get("tool_calls") and self._holds_its_calls(message.get("content")):
                del message["tool_calls" if self._shows_any_result else "content"]
        return self._chat.prompt_text(messages)

    def _holds_its_calls(self, content: str | None) -> bool:
        """A user's parser doesn't say where they are, so they stay in the text as well."""
        if content and is_spec(self._chat.tool_format):
            with suppress(Exception):
                return bool(self._find_calls(content)[1])
        return False

    @cached_property
    def _find_calls(self) -> Callable[[str], Any]:
        return find_parser(self._chat.tool_format)

    @cached_property
    def _shows_any_result(self) -> bool:
        """Some templates show one only after a call that they wrote."""
        turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
        result = {"role": "tool", "name": "tool", "tool_call_id": "0" * 9, "content": "0result0"}
        with suppress(ValueError, TypeError):
            return "0result0" in self._chat.prompt_text([*turns, result])
        return False


class ChatEngine:
    def __init__(self, sampler: Sampler, chat_format: ChatFormat) -> None:
        if sampler.tokenizer.chat_template is None:
            raise ValueError("agents need a model whose tokenizer has a chat template")
        self._sampler = sampler
        self._context = context = chat_format.context or _UNBOUNDED_CONTEXT
        self._limit = min(chat_format.max_prompt_tokens or context, context - 1)
        self._chats = lru_cache(16)(lambda tools: _ToolChat(sampler, chat_format, tools))
        self._plain_parser = ReplyParser(sampler.tokenizer, sampler.end_ids, None)

    def answer(self, calls: Sequence[ChatCall]) -> list[ChatAnswer | Refusal]:
        """Calls that are sampled alike share a batch. A bad one is refused alone."""
        results: dict[int, ChatAnswer | Refusal] = {}
        prompts: dict[int, tuple[Prompt, Sampling]] = {}
        parsers: dict[int, ReplyParser] = {}
        for index, call in enumerate(calls):
            try:
                _check_options(call.request)
                tokens, parsers[index] = self._encode(call.request)
            except Refusal as refusal:
                results[index] = refusal
                continue
            sampling = _sampling(call, room=self._context - len(tokens))
            prompts[index] = Prompt(tokens, call.request.n or 1, call.seed), sampling
        sampled = sample_together(self._sampler, list(prompts.values()))
        for (index, (prompt, _)), completions in zip(prompts.items(), sampled, strict=True):
            results[index] = self._write(calls[index], parsers[index], prompt, completions)
        return [results[index] for index in range(len(calls))]

    def _encode(self, request: ModelRequest) -> tuple[list[int], ReplyParser]:
        """Return its prompt, and what reads the replies."""
        if isinstance(request, TextRequest):
            return self._tokens(request.prompt, is_plain=True), self._plain_parser
        assert isinstance(request, ChatRequest)
        try:
            chat = self._chats(
                json.dumps([] if request.tool_choice == "none" else request.tools or [])
            )
            text = chat.text(request.messages)
        except Refusal:
            raise
        except Exception as error:  # a template is a program, and the messages are the agent's
            raise Refusal(400, f"messages: {type(error).__name__}: {error}") from None
        tokens = self._tokens(text, is_plain=False)
        try:
            return tokens, chat.parser
        except Exception as error:  # also from the tools' schemas
            name = self._sampler.tokenizer.name_or_path
            raise Refusal(400, f"tools can't be used with {name}: {error}") from None

    def _tokens(self, prompt: Any, *, is_plain: bool) -> list[int]:
        """A chat template writes its own special tokens."""
        tokenizer, limit = self._sampler.tokenizer, self._limit
        if isinstance(prompt, str):
            # Cuts add a few tokens each, so this only spares the work on what is far too long.
            count = 0
            for end in range(_CHUNK_CHARS, len(prompt), _CHUNK_CHARS):
                count += len(tokenizer.encode(prompt[end - _CHUNK_CHARS : end], verbose=False))
                if count > 2 * limit + _CHUNK_CHARS // 32:
                    raise _too_long(f"well over {limit}", limit)
            prompt = tokenizer.encode(prompt, add_special_tokens=is_plain, verbose=False)
        elif max(prompt) >= len(tokenizer):
            raise Refusal(400, f"prompt: the model has no token {max(prompt)}")
        if not prompt:
            raise Refusal(400, "the prompt has no tokens, once the model's template is applied")
        if len(prompt) > limit:
            raise _too_long(len(prompt), limit)
        return list(prompt)

    def _write(
        self, call: ChatCall, parser: ReplyParser, prompt: Prompt, completions: Sequence[Completion]
    ) -> ChatAnswer:
        sampled = sum(len(completion.tokens) for completion in completions)
        answer = ChatAnswer.model_validate(
            {
                "id": f"chatcmpl-{uuid.uuid4().hex}",
                "object": "chat.completion",
                "created": int(time.time()),
                "model": call.request.model,
                "prompt_token_ids": prompt.tokens,
                "choices": [
                    self._choice(call, index, one, self._read(call.request, parser, prompt, one))
                    for index, one in enumerate(completions)
                ],
                "usage": {
                    "prompt_tokens": len(prompt.tokens),
                    "completion_tokens": sampled,
                    "total_tokens": len(prompt.tokens) + sampled,
                },
            }
        )
        for choice, completion in zip(answer.choices, completions, strict=True):
            choice._support = completion.support
        return answer

    def _read(
        self, request: ModelRequest, parser: ReplyParser, prompt: Prompt, completion: Completion
    ) -> Reply:
        """The agent gets what comes before a stop text, while all the tokens train."""
        tokenizer, plain = self._sampler.tokenizer, self._plain_parser
        if stops := _stops(request):
            text = plain.parse((), completion).text
            if ends := [text.find(stop) for stop in stops if stop in text]:
                kept = tokenizer.encode(text[: min(ends)], add_special_tokens=False)
                completion = replace(completion, tokens=kept)
        try:
            reply = parser.parse(prompt.tokens, completion)
        except Exception as error:  # a user's parser, on a call that is malformed
            warnings.warn(f"the tool-call parser failed: {describe_error(error)}", stacklevel=1)
            reply = self._chats("[]").parser.parse(prompt.tokens, completion)
        if not isinstance(request, ChatRequest):
            return Reply(text=reply.text, content=reply.text)
        return replace(
            reply, calls=reply.calls[: 1 if request.parallel_tool_calls is False else None]
        )

    def _choice(
        self, call: ChatCall, index: int, completion: Completion, reply: Reply
    ) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [
                {
                    "id": _call_id(call.seed, index, place),
                    "type": "function",
                    "function": {"name": one.name, "arguments": json.dumps(one.arguments)},
                }
                for place, one in enumerate(reply.calls)
            ]
        is_wanted = getattr(call.request, "logprobs", None) is not None
        texts = [
            self._sampler.tokenizer.decode([x]) if is_wanted else "" for x in completion.tokens
        ]
        logprobs: list[dict[str, Any]] = [
            {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for text, logprob in zip(texts, completion.logprobs, strict=True)
        ]
        ending = "tool_calls" if reply.calls else "stop"
        return {
            "index": index,
            "message": message,
            "finish_reason": "length" if completion.truncated else ending,
            "logprobs": {"content": logprobs},
            "token_ids": completion.tokens,
        }


def _too_long(count: int | str, limit: int) -> Refusal:
    message = f"the prompt has {count} tokens, and the limit is {limit}"
    return Refusal(400, message, "context_length_exceeded")


def _check_options(request: ModelRequest) -> None:
    """Refuse what promises a kind of answer that sampling can't, and warn of what only steers."""
    given = {name: value for name, value in request if value}
    alternatives = "logprobs" if isinstance(request, TextRequest) else "top_logprobs"
    form = given.get("response_format", {})
    reasons = {}
    if alternatives in given:
        reasons[alternatives] = "gives only the sampled tokens' log-probs, so it must be 0"
    if not isinstance(form, dict) or form.get("type", "text") != "text":
        reasons["response_format"] = "can't be held to a format; ask for it in the prompt"
    if "suffix" in given:
        reasons["suffix"] = "only continues a text"
    if given.get("best_of", 1) not in (1, request.n):
        reasons["best_of"] = "returns all the answers that it samples; use n"
    for name, reason in reasons.items():
        message = f"{name}: a model that rlfuse serves {reason}"
        raise Refusal(400, message, "unsupported_parameter", {"param": name})
    forced = ["a forced tool_choice"] * (given.get("tool_choice", "auto") not in ("auto", "none"))
    for name in (*(one for one in _WITHOUT_EFFECT if one in given), *forced):
        warnings.warn(f"{name} has no effect on a model that rlfuse serves", stacklevel=1)


def _sampling(call: ChatCall, room: int) -> Sampling:
    """An agent's stop texts hold even under a run's settings: they are part of its logic."""
    request = call.request
    temperature = 1.0 if request.temperature is None else request.temperature
    greedy = temperature < _GREEDY_BELOW or request.top_p == 0
    sampling = call.sampling or Sampling(
        max_new_tokens=request.max_completion_tokens or request.max_tokens or DEFAULT_MAX_TOKENS,
        temperature=0.0 if greedy else temperature,
        top_p=request.top_p or 1.0,
    )
    limit = min(sampling.max_new_tokens, room)
    return replace(sampling, max_new_tokens=limit, stop=(*sampling.stop, *_stops(request)))


def _stops(request: ModelRequest) -> list[str]:
    given = [request.stop] if isinstance(request.stop, str) else request.stop or []
    return [text for text in given if text]


def _for_template(message: ChatMessage) -> dict[str, Any]:
    plain = message.plain()
    if isinstance(message.content, list):
        texts: list[Any] = [part.get("text") for part in message.content]
        if not all(isinstance(text, str) for text in texts):
            raise Refusal(400, "messages: a model that rlfuse serves takes text only")
        plain["content"] = "\n".join(texts)
    # Clients send back what is unset as null, and templates ask only whether a field is there.
    plain = {name: value for name, value in plain.items() if value is not None}
    if reasoning := plain.get("reasoning_content") or plain.get("reasoning"):
        plain |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if not (message.tool_calls and message.content):  # gpt-oss's template refuses all three
            plain.setdefault("thinking", reasoning)
    return {**plain, "role": "system" if message.role == "developer" else message.role}


def _call_id(*place: int) -> str:
    """Some templates show the id, so it must follow the seed. Mistral's wants nine characters."""
    return hashlib.sha256(repr(place).encode()).hexdigest()[:9]


class ChatBatcher(Batcher[ChatCall, ChatAnswer]):
    def __init__(self) -> None:
        super().__init__(patience=0.2, longest=2.0)

    async def ask(self, call: ChatCall) -> ChatAnswer:
        try:
            return await asyncio.wrap_future(self.submit(call))
        except BatchFailedError as error:
            raise Refusal(500, str(error)) from None
        except BatcherClosedError:
            raise Refusal(410, "the model is no longer served") from None


class LocalModel:
    """Loads and samples in a thread of its own."""

    def __init__(self, path: str, tool_format: str, callers: Callable[[], int]) -> None:
        self._calls = ChatBatcher()
        self._loaded: Future[None] = Future()
        self._loaded.set_running_or_notify_cancel()  # so that no single waiter can cancel it
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(path, tool_format, callers), daemon=True
        )
        self._thread.start()

    async def loaded(self) -> None:
        await asyncio.wrap_future(self._loaded)

    async def complete(self, request: ModelRequest) -> ChatAnswer:
        try:
            await self.loaded()
        except ValueError as error:
            raise Refusal(404, str(error)) from None
        seed = random.SystemRandom().getrandbits(64) if request.seed is None else request.seed
        return await self._calls.ask(ChatCall(request=request, seed=seed % 2**64))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(60)

    def _run(self, path: str, tool_format: str, callers: Callable[[], int]) -> None:
        try:
            model = ModelSection(path=locate_model(path))
            device = "cuda" if torch.cuda.is_available() else "cpu"
            sampler = make_sampler(model, RolloutSection(), device=device)
            context = context_length(model.path)
            engine = ChatEngine(sampler, ChatFormat(context=context, tool_format=tool_format))
        except Exception as error:
            cause = str(error).removeprefix("model.path: ")
            self._loaded.set_exception(ValueError(f"can't serve the model {path}: {cause}"))
            return
        self._loaded.set_result(None)
        with closing(sampler), closing(self._calls):
            while not self._closing.is_set():
                try:
                    self._calls.serve(engine.answer, callers)
                except Exception:  # its callers have been told, and later ones may fare better
                    logging.getLogger(__name__).exception("sampling from %s failed", path)
