"""Automatic prompt optimisation: beam search by textual gradients."""

import asyncio
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rlfuse.agents._adapters import MessagesAdapter, verdict
from rlfuse.agents._algorithm import Algorithm, Dataset, required
from rlfuse.agents._checks import as_reward, seconds, whole
from rlfuse.agents._resources import LLM, PromptTemplate, main_llm_name
from rlfuse.agents._rewriting import Trial, critique_request, edit_request, fields_of, revised


@dataclass(kw_only=True)
class Candidate:
    """A prompt that the search has tried."""

    version: int  # its place in the history; the seed is 0
    round: int
    parent: int | None = None
    critique: str | None = None
    prompt: PromptTemplate | None = None  # None if `error` says why there is none
    error: str | None = None
    batch_score: float | None = None  # on the latest validation batch that it met
    score: float | None = None  # on the whole validation set


class APO(Algorithm):
    """Improve the first `PromptTemplate` of the initial resources. `fit` returns the best.

    Each round draws `beam_width` parents from the beam. Each gets `branch_factor` children:
    `gradient_model` criticises the parent from `gradient_batch_size` training rollouts, and
    `apply_edit_model` rewrites it. Both default to the agent's own model. Old and new prompts
    are scored on one batch of `val_batch_size` tasks, the best `beam_width` stay, and the leader
    is scored on all validation tasks.

    A rollout that fails, gives no reward or isn't finished after `rollout_batch_timeout` seconds
    scores `failure_reward`.
    """

    _default_adapter = MessagesAdapter

    def __init__(
        self,
        *,
        gradient_model: LLM | None = None,
        apply_edit_model: LLM | None = None,
        gradient_batch_size: int = 4,
        val_batch_size: int = 16,
        beam_width: int = 4,
        branch_factor: int = 4,
        beam_rounds: int = 3,
        diversity_temperature: float = 1.0,
        rollout_batch_timeout: float = 3600.0,
        run_initial_validation: bool = True,
        failure_reward: float = 0.0,
        seed: int = 0,
    ) -> None:
        self._models = {"gradient_model": gradient_model, "apply_edit_model": apply_edit_model}
        for name, model in self._models.items():
            if not isinstance(model, LLM | None):
                raise TypeError(f"{name} must be LLM(model=..., endpoint=...), got {model!r:.80}")
        if not 0 <= diversity_temperature < math.inf:
            raise ValueError(
                f"diversity_temperature must be 0 or more, got {diversity_temperature}"
            )
        self._gradient_batch_size = whole("gradient_batch_size", gradient_batch_size)
        self._val_batch_size = whole("val_batch_size", val_batch_size)
        self._beam_width = whole("beam_width", beam_width)
        self._branch_factor = whole("branch_factor", branch_factor)
        self._beam_rounds = whole("beam_rounds", beam_rounds)
        self._temperature = diversity_temperature
        self._timeout = seconds("rollout_batch_timeout", rollout_batch_timeout)
        self._run_initial_validation = run_initial_validation
        self._failure_reward = as_reward(failure_reward)
        self._seed = whole("seed", seed, 0)
        self.history: list[Candidate] = []

    def get_best_prompt(self) -> PromptTemplate:
        """Return the prompt with the best score on all validation tasks, the oldest of equals."""
        scored = [one for one in self.history if one.score is not None]
        if not scored:
            raise ValueError("no prompt has been scored yet: run Trainer.fit first")
        best = max(scored, key=lambda one: one.score or 0.0)
        assert best.prompt is not None
        return best.prompt

    def _prepare(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> None:
        self._train = required("train_dataset", train_dataset, self)
        self._val = required("val_dataset", val_dataset, self)
        resources = self.initial_resources
        names = [name for name, value in resources.items() if isinstance(value, PromptTemplate)]
        if not names:
            raise ValueError("APO needs a PromptTemplate in initial_resources to start from")
        self._name = names[0]
        try:
            fields_of(resources[self._name])
        except ValueError as error:
            raise ValueError(f"the template {self._name!r} is malformed: {error}") from None
        if not isinstance(self.adapter, MessagesAdapter):
            raise TypeError(f"APO needs a MessagesAdapter, got {type(self.adapter).__name__}")
        self._critic, self._editor = map(self._model, self._models)

    async def run(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> Any:
        self._random = random.Random(self._seed)
        beam = [Candidate(version=0, round=0, prompt=self.initial_resources[self._name])]
        self.history = list(beam)
        if self._run_initial_validation:
            await self._validate(beam[0])
            print(f"seed prompt: validation reward {beam[0].score:.4g}")
        for number in range(1, self._beam_rounds + 1):
            children = await self._branch(beam, number)
            beam = await self._select([*beam, *children])
            await self._validate(leader := beam[0])
            print(
                f"round {number}: {len(children)} new prompts; version {leader.version} leads with "
                f"{leader.batch_score:.4g} on the batch and {leader.score:.4g} on all tasks"
            )
        best = self.get_best_prompt()
        await self.store.add_resources({**self.initial_resources, self._name: best})
        return best

    def _model(self, role: str) -> LLM:
        if (given := self._models[role]) is not None:
            return given
        if (main := main_llm_name(self.initial_resources)) is None:
            raise ValueError(f"APO needs a {role}, or a main_llm in initial_resources")
        own: LLM = self.initial_resources[main]
        return replace(own, sampling_parameters={})  # a limit that suits answers would cut prompts

    async def _branch(self, beam: Sequence[Candidate], number: int) -> list[Candidate]:
        """Return the new prompts. Every draw is made here, so timing can't change the search."""
        drawn = self._random.sample(beam, len(beam))
        children, growing = [], []
        for index in range(self._beam_width * self._branch_factor):
            parent = drawn[index // self._branch_factor % len(drawn)]
            children.append(
                Candidate(version=len(self.history), round=number, parent=parent.version)
            )
            self.history.append(children[-1])
            tasks = self._batch(self._train, self._gradient_batch_size)
            growing.append(self._grow(children[-1], parent, tasks, self._random.getrandbits(31)))
        if not any(await asyncio.gather(*growing)):
            raise RuntimeError(f"APO can't go on, as {children[0].error}")
        for child in children:
            twins = [old for old in self.history[: child.version] if old.prompt == child.prompt]
            if child.prompt is not None and twins:
                child.prompt, child.error = None, f"the rewrite repeats version {twins[0].version}"
        return [child for child in children if child.prompt is not None]

    async def _grow(self, child: Candidate, parent: Candidate, tasks: Dataset, seed: int) -> bool:
        """Return whether both models answered."""
        assert parent.prompt is not None
        trials = await self._try(parent, tasks, "train")
        try:
            request = critique_request(parent.prompt, trials)
            child.critique = await self._ask(self._critic, request, seed)
            answer = await self._ask(
                self._editor, edit_request(parent.prompt, child.critique), seed
            )
        except RuntimeError as error:
            child.error = str(error)
            return False
        try:
            child.prompt = revised(parent.prompt, answer)
        except ValueError as error:
            child.error = str(error)
        return True

    async def _ask(self, llm: LLM, text: str, seed: int) -> str:
        seeded = {"seed": seed} if llm.endpoint is None else {}  # some servers refuse a seed
        messages = [{"role": "user", "content": text}]
        return await self.proxy.complete(llm, messages, temperature=self._temperature, **seeded)

    async def _select(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Of equals, the older prompt stays."""
        tasks = self._batch(self._val, self._val_batch_size)
        for candidate, score in zip(
            candidates,
            await asyncio.gather(*(self._score(one, tasks) for one in candidates)),
            strict=True,
        ):
            candidate.batch_score = score
        ranked = sorted(candidates, key=lambda one: (-(one.batch_score or 0.0), one.version))
        return ranked[: self._beam_width]

    async def _validate(self, candidate: Candidate) -> None:
        """Once only: the best of several noisy scores would favour a prompt that leads for long."""
        if candidate.score is None:
            candidate.score = await self._score(candidate, self._val)

    async def _score(self, candidate: Candidate, tasks: Dataset) -> float:
        trials = await self._try(candidate, tasks, "val")
        if failed := [trial for trial in trials if trial.failed]:
            print(
                f"version {candidate.version}: {len(failed)} of {len(trials)} rollouts failed, "
                f"first: {failed[0].result.error}"
            )
        return fmean(trial.score for trial in trials)

    async def _try(self, candidate: Candidate, tasks: Dataset, mode: str) -> list[Trial]:
        store, name = self.store, f"apo-{candidate.version}"
        await store.update_resources(name, {**self.initial_resources, self._name: candidate.prompt})
        ids = [
            (await store.enqueue_rollout(tasks[index], mode, name)).rollout_id
            for index in range(len(tasks))
        ]
        await store.wait_for_rollouts(rollout_ids=ids, timeout=self._timeout)
        trials = []
        for rollout in [await store.cancel_rollout(one) for one in ids]:
            spans = await store.query_spans(rollout.rollout_id)
            reward, _ = verdict(rollout, spans)
            trials.append(
                Trial(
                    task=rollout.input,
                    score=self._failure_reward if reward is None else reward,
                    failed=reward is None,
                    result=self.adapter.adapt(rollout, spans),
                )
            )
        return trials

    def _batch(self, tasks: Dataset, size: int) -> list[Any]:
        return [tasks[i] for i in self._random.sample(range(len(tasks)), min(size, len(tasks)))]
