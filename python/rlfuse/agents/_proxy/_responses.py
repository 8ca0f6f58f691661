"""OpenAI's Responses API, as a translation to and from a chat completion."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import Field

from rlfuse.agents._proxy._protocol import ChatAnswer, ChatRequest, PassThrough, Refusal, parse
from rlfuse.agents._records import Span

_Json = dict[str, Any]

_NEED_OPENAI = ("background", "context_management", "conversation", "prompt")
# They play no part in the answer.
_DROPPED = (
    "max_tool_calls",  # of hosted tools
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream",
    "stream_options",
    "truncation",
)
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesRequest(PassThrough):
    """Other fields, such as `temperature`, mean the same in a chat request."""

    model: str = ""
    input: str | list[_Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Json] | None = None
    tool_choice: str | _Json | None = None
    text: _Json | None = None
    reasoning: _Json | None = None
    include: list[str] | None = None
    max_output_tokens: int | None = None

    def as_chat(self, earlier: Sequence[Span]) -> ChatRequest:
        """`earlier` are the attempt's spans, where `previous_response_id` is looked for."""
        rest = dict(self.model_extra or {})
        for name in _NEED_OPENAI:
            if rest.pop(name, None):
                raise Refusal(400, f"{name}: the proxy doesn't offer it", "unsupported_parameter")
        items = [{"content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        scored = rest.get("top_logprobs") or "message.output_text.logprobs" in (self.include or ())
        try:
            chat = {name: value for name, value in rest.items() if name not in _DROPPED} | {
                "model": self.model,
                "messages": [*system, *self._history(earlier), *_messages(items)],
                "tools": [_function(tool, "tools") for tool in self.tools or ()] or None,
                "tool_choice": self._tool_choice(),
                "response_format": self._format(),
                "verbosity": (self.text or {}).get("verbosity"),
                "reasoning_effort": (self.reasoning or {}).get("effort"),
                "max_completion_tokens": self.max_output_tokens,
                "logprobs": True if scored else None,
            }
        except (AttributeError, KeyError, TypeError) as error:
            raise Refusal(400, f"the request is malformed: {error!r}") from None
        if not self.tools:  # a chat request can't have it then
            chat.pop("parallel_tool_calls", None)
        return parse(ChatRequest, json.dumps({k: v for k, v in chat.items() if v is not None}))

    def span_attributes(self, response_id: str) -> _Json:
        return {"response_id": response_id, "has_instructions": bool(self.instructions)}

    def response(self, answer: ChatAnswer, asked: ChatRequest, response_id: str) -> _Json:
        reason = _INCOMPLETE.get(answer.choices[0].finish_reason or "")
        details = (getattr(answer, "usage", None) or {}).get("completion_tokens_details") or {}
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": list(_output(answer, asked, "incomplete" if reason else "completed")),
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": asked.parallel_tool_calls is not False,
            "usage": {
                "input_tokens": answer.count("prompt_tokens"),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.count("completion_tokens"),
                "output_tokens_details": {"reasoning_tokens": details.get("reasoning_tokens") or 0},
                "total_tokens": answer.count("total_tokens"),
            },
        }

    def _history(self, earlier: Sequence[Span]) -> list[_Json]:
        """An earlier response's instructions don't carry over."""
        if (wanted := self.previous_response_id) is None:
            return []
        for call in (span.attributes for span in earlier):
            if call.get("response_id") == wanted and "choices" in call:
                answer = {k: v for k, v in call["choices"][0]["message"].items() if v or v == ""}
                return [*call["messages"][call["has_instructions"] :], answer]
        message = f"previous_response_id: this attempt has no response {wanted!r:.80}"
        raise Refusal(400, message, "previous_response_not_found")

    def _tool_choice(self) -> str | _Json | None:
        if isinstance(self.tool_choice, dict):
            return _function(self.tool_choice, "tool_choice")
        return self.tool_choice if self.tools else None

    def _format(self) -> _Json | None:
        schema = dict((self.text or {}).get("format") or {"type": "text"})
        if (kind := schema.pop("type")) == "text":
            return None
        return {"type": kind, kind: schema} if kind == "json_schema" else {"type": kind}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _function(tool: _Json, place: str) -> _Json:
    if tool["type"] != "function":
        raise Refusal(400, f"{place}: the proxy takes only functions, not {tool['type']!r:.80}")
    names = ("name", "description", "parameters", "strict")
    function = {name: tool[name] for name in names if tool.get(name) is not None}
    return {"type": "function", "function": function}


def _messages(items: Sequence[_Json]) -> list[_Json]:
    """The items of one answer, which are its reasoning, text and calls, become one message."""
    messages: list[_Json] = []

    def answer() -> _Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in items:
        kind, role = item.get("type") or "message", item.get("role", "user")
        if kind == "message" and role == "assistant":
            text = _content(item["content"] or "")
            turn = answer()
            turn["content"] = f"{turn['content']}\n\n{text}" if turn["content"] else text
        elif kind == "message":
            messages.append({"role": role, "content": _content(item["content"])})
        elif kind == "reasoning":
            if text := _content(item.get("content") or item.get("summary") or ""):
                answer()["reasoning_content"] = text
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            answer().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": _content(item["output"])}
            messages.append({"role": "tool", **result})
        else:
            raise Refusal(400, f"input: the proxy takes no item of the type {kind!r:.80}")
    return messages


def _content(content: str | Sequence[_Json]) -> str | list[_Json]:
    if isinstance(content, str):
        return content
    parts = [_part(part) for part in content]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(part: _Json) -> _Json:
    kind = part["type"]
    if kind.endswith("text") or kind == "refusal":
        return {"type": "text", "text": part["refusal" if kind == "refusal" else "text"]}
    if kind == "input_image" and part.get("image_url"):
        image = {"url": part["image_url"], "detail": part.get("detail") or "auto"}
        return {"type": "image_url", "image_url": image}
    raise Refusal(400, f"input: the proxy takes text and images' URLs, not this {kind!r:.80}")


def _output(answer: ChatAnswer, asked: ChatRequest, status: str) -> Iterator[_Json]:
    choice = answer.as_asked(asked)["choices"][0]
    message, calls = choice["message"], answer.choices[0].message.tool_calls or ()
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        thought = {"type": "reasoning_text", "text": reasoning}
        yield {"type": "reasoning", "id": new_id("rs"), "summary": [], "content": [thought]}
    text = answer.choices[0].message.text()
    part = {"type": "output_text", "text": text, "annotations": []}
    part["logprobs"] = (choice["logprobs"] or {}).get("content") or []
    if refusal := message.get("refusal"):
        part = {"type": "refusal", "refusal": refusal}
    if text or refusal or not calls:
        said = {"role": "assistant", "status": status, "content": [part]}
        yield {"type": "message", "id": new_id("msg"), **said}
    for call in calls:
        if call.function is not None:
            arguments = call.function.arguments
            yield {
                "type": "function_call",
                "id": new_id("fc"),
                "call_id": getattr(call, "id", None) or new_id("call"),
                "name": call.function.name,
                "arguments": arguments
                if isinstance(arguments, str)
                else json.dumps(arguments or {}),
                "status": "completed",
            }


def response_events(response: Mapping[str, Any]) -> Iterator[str]:
    """A finished response as a stream of server-sent events."""
    begun = {**response, "status": "in_progress", "output": []}
    begun |= {"usage": None, "incomplete_details": None}
    steps: list[tuple[str, _Json]] = [(x, {"response": begun}) for x in ("created", "in_progress")]
    for index, item in enumerate(response["output"]):
        steps += [(name, {"output_index": index, **rest}) for name, rest in _item_events(item)]
    steps.append((response["status"], {"response": response}))
    for number, (name, rest) in enumerate(steps):
        event = {"type": f"response.{name}", "sequence_number": number, **rest}
        yield f"event: response.{name}\ndata: {json.dumps(event)}\n\n"


def _item_events(item: _Json) -> Iterator[tuple[str, _Json]]:
    place: _Json = {"item_id": item["id"]}
    empty: _Json = {"arguments": ""} if "arguments" in item else {"content": []}
    yield "output_item.added", {"item": {**item, **empty, "status": "in_progress"}}
    if "arguments" in item:
        call = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.delta", {**place, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**place, **call}
    else:
        [part], place = item["content"], {**place, "content_index": 0}
        field = "refusal" if "refusal" in part else "text"
        scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield (
            "content_part.added",
            {**place, "part": {**part, field: "", **{k: [] for k in scores}}},
        )
        yield f"{part['type']}.delta", {**place, **scores, "delta": part[field]}
        yield f"{part['type']}.done", {**place, **scores, field: part[field]}
        yield "content_part.done", {**place, "part": part}
    yield "output_item.done", {"item": item}
