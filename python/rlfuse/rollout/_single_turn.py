"""The rollout worker for a question with one answer."""

from collections.abc import Sequence
from itertools import groupby

from rlfuse.config import DataSection
from rlfuse.rollout._engines import SamplingWorker
from rlfuse.rollout._prompts import Prompter
from rlfuse.rollout._records import (
    Completion,
    Group,
    Prompt,
    Request,
    Sampler,
    Segment,
    SegmentBuilder,
    Trajectory,
)
from rlfuse.rollout._reward import Reward


class SingleTurnWorker(SamplingWorker):
    def __init__(self, sampler: Sampler, data: DataSection, reward: Reward) -> None:
        super().__init__(sampler)
        self._prompter = Prompter(sampler.tokenizer, data)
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
            (request.task, self._sampler.text(completion))
            for request, completions in zip(requests, sampled, strict=True)
            for completion in completions
        ]
        scored = zip(answers, self._reward.score(answers), strict=True)
        groups = []
        for request, prompt, completions in zip(requests, prompts, sampled, strict=True):
            trajectories = tuple(
                Trajectory(
                    segments=_segments(prompt, completion),
                    text=text,
                    reward=score.value,
                    truncated=completion.truncated,
                    error=score.error,
                    metrics=score.metrics,
                )
                for completion, ((_, text), score) in zip(completions, scored, strict=False)
            )
            groups.append(Group(task=request.task, trajectories=trajectories))
        return groups


def _segments(prompt: Prompt, completion: Completion) -> tuple[Segment, ...]:
    builder = SegmentBuilder()
    builder.add(prompt.tokens, completion)
    return builder.build()
