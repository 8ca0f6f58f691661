"""Send each call to its model, and record it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from rlfuse.agents._local_model import LocalModel
from rlfuse.agents._records import CHAT_SPAN, Rollout, Span
from rlfuse.agents._resources import LLM, Resources, llms_in, main_llm_name
from rlfuse.agents._store import Store
from rlfuse.agents._upstream import Upstreams
from rlfuse.agents._wire import ChatAnswer, ChatRequest, Choice, Refusal

TRAINING = "rlfuse.training"  # in the metadata of a rollout whose main model is the policy


class Router:
    def __init__(self, store: Store, tool_format: str) -> None:
        self.policy: Callable[[Rollout, ChatRequest], Awaitable[ChatAnswer]] = no_policy
        self._store = store
        self._tool_format = tool_format
        self._upstreams = Upstreams()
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
        facts = {"resource": name, "main": name == main, "agent": agent or request.user}
        facts |= {"messages": asked["messages"], "tools": request.tools}
        span = Span(
            rollout_id=rollout.rollout_id,
            attempt_id=rollout.attempt.attempt_id,
            name=CHAT_SPAN,
            attributes=facts,
            start_time=time.time(),
        )
        try:
            if name == main and rollout.metadata.get(TRAINING):
                answer = await self.policy(rollout, request)
            else:
                answer = await self.complete(resources[name], request)
        except Refusal as refusal:
            await self._store.add_span(replace(span, error=refusal.message))
            raise
        choices = [_choice_facts(choice) for choice in answer.choices]
        facts |= {"prompt_token_ids": answer.prompt_token_ids, "choices": choices}
        if await self._store.add_span(replace(span, attributes=facts)) is None:
            raise ended()
        return answer

    def _local_model(self, llm: LLM) -> LocalModel:
        if llm.model not in self._local:
            self._local[llm.model] = LocalModel(
                llm.model, self._tool_format, lambda: len(self._store._active_attempts())
            )
        return self._local[llm.model]


async def no_policy(rollout: Rollout, request: ChatRequest) -> ChatAnswer:
    raise Refusal(410, "the training run that queued this rollout has ended")


def ended() -> Refusal:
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


def _choice_facts(choice: Choice) -> dict[str, Any]:
    scored = choice.logprobs.content if choice.logprobs else None
    return {
        "message": choice.message.plain(),
        "finish_reason": choice.finish_reason,
        "token_ids": choice.token_ids,
        "logprobs": None if scored is None else [token.logprob for token in scored],
        **({"support": choice._support.to_json()} if choice._support else {}),
    }
