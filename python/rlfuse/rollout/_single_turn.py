"""The rollout worker for a question with one answer."""

from collections.abc import Sequence
from itertools import groupby

from rlfuse.data import Task
from rlfuse.rollout._checkpoint import load_model, load_tokenizer
from rlfuse.rollout._prompts import encode_prompt
from rlfuse.rollout._records import Group, Request, Trajectory, Weights
from rlfuse.rollout._reward import Reward
from rlfuse.rollout._sampler import Completion, Prompt, TransformersSampler


class SingleTurnWorker:
    def __init__(self, model_path: str, reward: Reward, *, batch_size: int, device: str) -> None:
        self._tokenizer = load_tokenizer(model_path)
        self._sampler = TransformersSampler(
            load_model(model_path, device), self._tokenizer, batch_size
        )
        self._reward = reward

    def rollout(self, requests: Sequence[Request]) -> list[Group]:
        groups = []
        for sampling, run in groupby(requests, key=lambda request: request.sampling):
            alike = list(run)
            prompts = [
                Prompt(encode_prompt(self._tokenizer, r.task), r.count, r.seed) for r in alike
            ]
            sampled = self._sampler.sample(prompts, sampling)
            for request, prompt, completions in zip(alike, prompts, sampled, strict=True):
                scored = tuple(self._score(request.task, prompt, one) for one in completions)
                groups.append(Group(task=request.task, trajectories=scored))
        return groups

    def load_weights(self, weights: Weights) -> None:
        self._sampler.load_weights(weights)

    def _score(self, task: Task, prompt: Prompt, completion: Completion) -> Trajectory:
        text = self._sampler.text(completion)
        given = len(prompt.tokens)
        return Trajectory(
            tokens=(*prompt.tokens, *completion.tokens),
            sampled=(False,) * given + (True,) * len(completion.tokens),
            logprobs=(0.0,) * given + tuple(completion.logprobs),
            text=text,
            reward=self._reward(task, text),
            truncated=completion.truncated,
        )
