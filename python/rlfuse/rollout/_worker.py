"""Choose the sampler, and answer questions with it."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import groupby

from rlfuse.config import DataSection, ModelSection, RolloutSection
from rlfuse.data import Task
from rlfuse.rollout._chat import Prompter
from rlfuse.rollout._checkpoint import choose_attention, load_model, load_tokenizer, on_device
from rlfuse.rollout._records import (
    Completion,
    Group,
    Prompt,
    Request,
    Sampler,
    Segment,
    SegmentBuilder,
    Trajectory,
    Weights,
)
from rlfuse.rollout._replies import Reply, ReplyParser
from rlfuse.rollout._reward import Reward, Score
from rlfuse.rollout._sampler import TransformersSampler
from rlfuse.rollout._weights import Adapters


def check_engine(rollout: RolloutSection) -> None:
    if rollout.engine == "vllm" and find_spec("vllm") is None:
        raise ImportError("rollout.engine=vllm needs vLLM: install rlfuse[vllm]")


def make_sampler(model: ModelSection, rollout: RolloutSection, *, device: str) -> Sampler:
    check_engine(rollout)
    model = on_device(model, device)
    adapters = Adapters(model, device) if model.lora_rank else None
    if rollout.engine == "vllm":
        from rlfuse.rollout._vllm import VllmSampler

        return VllmSampler(model, rollout, device, adapters)
    lm = load_model(model.path, device, dtype=model.dtype, long_rope=model.long_rope is not False)
    # Its auxiliary loss, which sampling has no use for, fails on a cached step.
    lm.config.get_text_config().output_router_logits = False
    choose_attention(lm, model, device)
    return TransformersSampler(lm, load_tokenizer(model.path), rollout.batch_size, adapters)


class SamplingWorker:
    """All of a `RolloutWorker` but `rollout`."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def load_weights(self, weights: Weights) -> None:
        self._sampler.load_weights(weights)

    def sleep(self) -> None:
        self._sampler.sleep()

    def close(self) -> None:
        self._sampler.close()


class SingleTurnWorker(SamplingWorker):
    def __init__(self, sampler: Sampler, data: DataSection, reward: Reward) -> None:
        super().__init__(sampler)
        self._prompter = Prompter(sampler.tokenizer, data)
        self._parser = ReplyParser(sampler.tokenizer, sampler.end_ids, self._prompter.chat)
        self._reward = reward

    def rollout(self, requests: Sequence[Request]) -> list[Group]:
        groups = []
        for _, alike in groupby(requests, key=lambda request: request.sampling):
            groups += self._answer(list(alike))
        return groups

    def close(self) -> None:
        self._reward.close()
        super().close()

    def _answer(self, requests: Sequence[Request]) -> list[Group]:
        prompts = [Prompt(self._prompter.encode(r.task), r.count, r.seed) for r in requests]
        sampled = self._sampler.sample(prompts, requests[0].sampling)
        answers = [
            (request.task, self._parser.parse(prompt.tokens, completion))
            for request, prompt, completions in zip(requests, prompts, sampled, strict=True)
            for completion in completions
        ]
        scored = zip(answers, score_replies(self._reward, answers), strict=True)
        groups = []
        for request, prompt, completions in zip(requests, prompts, sampled, strict=True):
            trajectories = tuple(
                Trajectory(
                    segments=_segments(prompt, completion),
                    text=reply.text,
                    reward=score.value,
                    truncated=completion.truncated,
                    error=score.error,
                    metrics=score.metrics,
                    reward_parts=score.parts,
                )
                for completion, ((_, reply), score) in zip(completions, scored, strict=False)
            )
            groups.append(Group(task=request.task, trajectories=trajectories))
        return groups


def score_replies(reward: Reward, answers: Sequence[tuple[Task, Reply]]) -> list[Score]:
    texts = [(task, reply.text) for task, reply in answers]
    return reward.score(texts, [reply.parts() for _, reply in answers])


def _segments(prompt: Prompt, completion: Completion) -> tuple[Segment, ...]:
    builder = SegmentBuilder()
    builder.add(prompt.tokens, completion)
    return builder.build()
