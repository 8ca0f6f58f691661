"""Learners of a tiny model, batches for them, and their losses in plain float64 torch."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rlfuse.config import LanguageConfig
from rlfuse.data import Task
from rlfuse.rollout._records import Group, Segment, Support, Trajectory
from rlfuse.rollout._weights import Adapters, parameters_of
from rlfuse.train._learner import PolicyLearner
from support import oracle
from support.tiny_models import VOCAB, support_mask

PROMPT = (5, 6, 7)
TEMPERATURE = 0.7


def config_of(path, **keys):
    """Keys go without their section. The gradient is exact unless they ask for a sample."""
    config = LanguageConfig()
    sections = config.algorithm, config.model, config.train, config.rollout, config.run
    usual = {
        "path": str(path),
        "dtype": "float32",
        "temperature": TEMPERATURE,
        "sample_below": None,
    }
    for key, value in (usual | keys).items():
        setattr(next(section for section in sections if hasattr(section, key)), key, value)
    config.algorithm.resolve()
    return config


def learner_of(path, device="cpu", **keys):
    return PolicyLearner(config_of(path, **keys), device=device)


def segment(*turns, logprob=-4.0, rewards=()):
    """`turns` are token tuples, given and sampled by turns."""
    sampled = tuple(bool(index % 2) for index, turn in enumerate(turns) for _ in turn)
    logprobs = tuple(logprob * flag if flag else 0.0 for flag in sampled)
    return Segment(tokens=sum(turns, ()), sampled=sampled, logprobs=logprobs, rewards=rewards)


def attempt(reward, *segments):
    return Trajectory(segments=segments, text="", reward=reward, truncated=False)


def task_group(*attempts, topic="sums"):
    task = Task(prompt=({"role": "user", "content": "the same prompt"},), extra={"topic": topic})
    return Group(task=task, trajectories=attempts)


def group(*rewards, topic="sums", logprob=-4.0):
    """One answer of one turn for each reward, each longer than the last."""
    answers = [tuple(range(10 * index + 10, 11 * index + 12)) for index in range(len(rewards))]
    segments = [segment(PROMPT, answer, logprob=logprob) for answer in answers]
    return task_group(*map(attempt, rewards, segments), topic=topic)


def single_turns():
    return [group(1, 0, 0, 0.5), group(1, 1, 1, topic="words"), group(0, math.nan, 2)]


def episodes():
    """All that agents bring: segments, observations, placed rewards, and attempts that failed."""
    placed = segment(PROMPT, (20, 21), (9,), (22,), rewards=(0, 0, 0, 0, 0.25, 0, 0.5))
    agents = task_group(
        attempt(0.75, placed, segment((8, 9), (23, 24, 25))),
        attempt(0.0, segment((5, 6, 40, 41), (30,), logprob=math.nan)),
        attempt(2.0, segment(PROMPT, (31,)), segment(PROMPT), segment((5, 50), (32, 33), (9,))),
        attempt(5.0),
        attempt(math.nan, segment(PROMPT, (34, 35))),
        topic="tools",
    )
    return [agents, group(1, 1, topic="words"), group(0, 1, 0.5, logprob=-7.0), group(3)]


def replayed():
    """`episodes`, with a kept set of 1 to 12 ids for each sampled token but the last group's."""
    random = np.random.default_rng(0)

    def kept(token, sampled):
        others = random.integers(VOCAB, size=random.integers(12))
        return np.union1d(others, [token]).astype(np.int32) if sampled else np.empty(0, np.int32)

    def with_sets(one):
        segments = [
            replace(s, support=Support.of(list(map(kept, s.tokens, s.sampled))))
            for s in one.segments
        ]
        return replace(one, segments=tuple(segments))

    *groups, last = episodes()
    return [*(replace(g, trajectories=tuple(map(with_sets, g.trajectories))) for g in groups), last]


def plain_scores(model, groups):
    """A padded row for each trajectory, which holds the sampled tokens of all its segments."""
    logits, rows = by_segment(lambda ids: model(input_ids=ids).logits.double(), groups), []
    for number, one_group in enumerate(groups):
        for one in one_group.trajectories:
            parts = [_segment_scores(logits[s], s) for s in one.segments if any(s.sampled)]
            if parts:
                scores = torch.cat(parts)
                if not any(s.rewards for s in one.segments):
                    scores[-1, 3] = one.reward
                rows.append((scores, one.reward, number))
    scores, rewards, numbers = zip(*rows, strict=True)
    logprobs, entropy, sampler, token_rewards = pad_sequence(scores, batch_first=True).unbind(2)
    sampled = pad_sequence([torch.ones(len(row)) for row in scores], batch_first=True).bool()
    rewards = torch.tensor(rewards, dtype=torch.float64)
    return SimpleNamespace(
        logprobs=logprobs,
        entropy=entropy,
        sampler=sampler.detach(),
        token_rewards=token_rewards.detach().nan_to_num(),
        sampled=sampled,
        live=sampled & rewards.isfinite()[:, None],
        rewards=rewards,
        groups=torch.tensor(numbers),
    )


def by_segment(forward, groups):
    """The outputs that predict each segment's tokens. Padding comes after, so none sees it."""
    segments = [s for g in groups for one in g.trajectories for s in one.segments]
    outputs = forward(pad_sequence([torch.tensor(s.tokens) for s in segments], batch_first=True))
    return {s: row[: len(s.tokens) - 1] for s, row in zip(segments, outputs, strict=True)}


def _segment_scores(logits, one):
    ids = torch.tensor(one.tokens)
    if one.support:
        logits = logits.masked_fill(~support_mask(one.support)[1:], -math.inf)
    scores = oracle.token_logprobs(logits, ids[1:], temperature=TEMPERATURE)
    given = (torch.tensor(x).double()[1:] for x in (one.logprobs, one.rewards or [0] * len(ids)))
    return torch.stack([*scores, *given], 1)[torch.tensor(one.sampled[1:])]


def watch_steps(network):
    """Return a list that gets the `weights` and `gradients` before each optimizer step."""
    seen, step = [], network.optimizer.step

    def watched():
        whole, trained = network._ranks.whole, network._trained.items()
        weights = {name: whole(p).clone() for name, p in trained}
        gradients = {name: whole(p.grad).clone() for name, p in trained}
        seen.append(SimpleNamespace(weights=weights, gradients=gradients))
        return step()

    network.optimizer.step = watched
    return seen


def weights_of(learner):
    """What changes in the plain model, if a sampler takes the weights of all ranks."""
    parts = [dict(learner.weights())] * learner._ranks.size
    if len(parts) > 1:
        torch.distributed.all_gather_object(parts, parts[0])
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    keys = learner._config.model
    return dict(parameters_of(arrays, Adapters(keys, "cpu") if keys.lora_rank else None))


def state_of(learner):
    """A copy with whole tensors, as a checkpoint of format 1 has it."""

    def copied(part):
        if isinstance(part, dict):
            return {name: copied(x) for name, x in part.items()}
        return learner._ranks.whole(part).clone() if isinstance(part, torch.Tensor) else part

    return copied(learner.state_dict())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
