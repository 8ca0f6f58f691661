"""Chat completions from a sampler: the policy's, or that of a model which the proxy loads."""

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
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rlfuse._user_code import describe_error
from rlfuse.agents._proxy._protocol import ChatAnswer, ChatMessage, ChatRequest, Refusal
from rlfuse.config import ModelSection, RolloutSection
from rlfuse.rollout import (
    Batcher,
    BatcherClosedError,
    BatchFailedError,
    Chat,
    Completion,
    Prompt,
    Reply,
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


@dataclass(frozen=True, kw_only=True)
class ChatCall:
    request: ChatRequest
    seed: int
    sampling: Sampling | None = None  # a run's, in place of the request's


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    context: int | None  # the most tokens of a prompt and its answer
    tool_format: str
    max_prompt_tokens: int | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class ChatEngine:
    def __init__(self, sampler: Sampler, chat_format: ChatFormat) -> None:
        if sampler.tokenizer.chat_template is None:
            raise ValueError("agents need a model whose tokenizer has a chat template")
        self._sampler = sampler
        self._format = chat_format
        self._context = chat_format.context or _UNBOUNDED_CONTEXT
        self._parse = find_parser(chat_format.tool_format)

    def answer(self, calls: Sequence[ChatCall]) -> list[ChatAnswer | Refusal]:
        """Calls that are sampled alike share a batch. A bad one is refused alone."""
        results: dict[int, ChatAnswer | Refusal] = {}
        prompts: dict[int, tuple[Prompt, Sampling]] = {}
        for index, call in enumerate(calls):
            try:
                tokens = self._encode(call.request)
            except Refusal as refusal:
                results[index] = refusal
                continue
            sampling = _sampling(call, room=self._context - len(tokens))
            prompts[index] = Prompt(tokens, call.request.n or 1, call.seed), sampling
        sampled = sample_together(self._sampler, list(prompts.values()))
        for (index, (prompt, _)), completions in zip(prompts.items(), sampled, strict=True):
            results[index] = self._write(calls[index], prompt, completions)
        return [results[index] for index in range(len(calls))]

    def _encode(self, request: ChatRequest) -> list[int]:
        messages = [_as_text(message) for message in request.messages]
        try:
            tokens = Chat(
                self._sampler.tokenizer,
                tools=_tools(request),
                tool_format=self._format.tool_format,
                template_kwargs=self._format.template_kwargs,
            ).prompt(messages)
        except Exception as error:  # a template is a program, and the messages are the agent's
            raise Refusal(400, f"messages: {type(error).__name__}: {error}") from None
        if not tokens:
            raise Refusal(400, "messages: the model's chat template gives no tokens for them")
        limit = min(self._format.max_prompt_tokens or self._context, self._context - 1)
        if len(tokens) > limit:
            message = f"the prompt has {len(tokens)} tokens, and the limit is {limit}"
            raise Refusal(400, message, "context_length_exceeded")
        return tokens

    def _write(
        self, call: ChatCall, prompt: Prompt, completions: Sequence[Completion]
    ) -> ChatAnswer:
        sampled = sum(len(completion.tokens) for completion in completions)
        answer = ChatAnswer.model_validate(
            {
                "id": f"chatcmpl-{uuid.uuid4().hex}",
                "object": "chat.completion",
                "created": int(time.time()),
                "model": call.request.model,
                "prompt_token_ids": prompt.tokens,
                "choices": [self._choice(call, *pair) for pair in enumerate(completions)],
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

    def _choice(self, call: ChatCall, index: int, completion: Completion) -> dict[str, Any]:
        spoken = [token for token in completion.tokens if token not in self._sampler.end_ids]
        text = self._sampler.tokenizer.decode(spoken, skip_special_tokens=True)
        text = text[: min((text.find(s) for s in _stops(call.request) if s in text), default=None)]
        reply = self._read(text) if _tools(call.request) else Reply(text=text, content=text)
        message: dict[str, Any] = {"role": "assistant", "content": reply.content}
        if reply.calls:
            message["content"] = reply.content.strip() or None
            message["tool_calls"] = [
                {
                    "id": _call_id(call.seed, index, place),
                    "type": "function",
                    "function": {"name": one.name, "arguments": json.dumps(one.arguments)},
                }
                for place, one in enumerate(reply.calls)
            ]
        decode = self._sampler.tokenizer.decode if call.request.logprobs else lambda _: ""
        logprobs: list[dict[str, Any]] = [
            {"token": decode([token]), "logprob": logprob, "bytes": None, "top_logprobs": []}
            for token, logprob in zip(completion.tokens, completion.logprobs, strict=True)
        ]
        ending = "tool_calls" if reply.calls else "stop"
        return {
            "index": index,
            "message": message,
            "finish_reason": "length" if completion.truncated else ending,
            "logprobs": {"content": logprobs},
            "token_ids": completion.tokens,
        }

    def _read(self, text: str) -> Reply:
        try:
            content, calls = self._parse(text)
            return Reply(text=text, content=content, calls=calls)
        except Exception as error:  # a user's parser, on a call that is malformed
            warnings.warn(f"the tool-call parser failed: {describe_error(error)}", stacklevel=1)
            return Reply(text=text, content=text)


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


def _stops(request: ChatRequest) -> list[str]:
    given = [request.stop] if isinstance(request.stop, str) else request.stop or []
    return [text for text in given if text]


def _tools(request: ChatRequest) -> list[dict[str, Any]]:
    return [] if request.tool_choice == "none" else request.tools or []


def _as_text(message: ChatMessage) -> dict[str, Any]:
    plain = message.plain()
    if isinstance(message.content, list):
        texts: list[Any] = [part.get("text") for part in message.content]
        if not all(isinstance(text, str) for text in texts):
            raise Refusal(400, "messages: a model that rlfuse serves takes text only")
        plain["content"] = "\n".join(texts)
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

    async def complete(self, request: ChatRequest) -> ChatAnswer:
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
