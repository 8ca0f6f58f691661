"""PPO and its group-robust form, over any policy with a critic."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

import rlfuse
from rlfuse.config import GymConfig, given
from rlfuse.control._descent import Descent, Tally, ascent_loss, learning
from rlfuse.control._networks import Actor, Mlp, snapshot
from rlfuse.control._policy import Design
from rlfuse.control._records import Experience, Transitions
from rlfuse.control._spaces import Choices
from rlfuse.train import State, Update

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Agent(Protocol):
    """A policy as PPO sees it."""

    @property
    def actor(self) -> nn.Module: ...

    def features(self, states: np.ndarray) -> Tensor:
        """Return the critic's input, on the CPU and without a gradient."""

    def judge(self, states: np.ndarray, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's log-prob and each state's entropy, on the CPU."""


class VectorAgent:
    def __init__(self, design: Design, actor: Actor) -> None:
        self.actor = actor
        self._discrete = isinstance(design.actions, Choices)

    def features(self, states: np.ndarray) -> Tensor:
        return torch.from_numpy(states)

    def judge(self, states: np.ndarray, actions: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.actor(torch.from_numpy(states))
        if self._discrete:
            return categorical(outputs, actions)
        return clipped_gaussian(outputs, self.actor.log_std, actions)


def categorical(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    scores = rlfuse.token_logprobs(logits, actions, entropy=True)
    return scores.logprobs, given(scores.entropy)


def clipped_gaussian(mean: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """An action at a bound has the probability of the whole tail that was clipped to it.

    So the action that the environment got is all that needs keeping. The entropy is unclipped.
    """
    z = (actions - mean) * (-log_std).exp()
    inside = -0.5 * z.square() - (log_std + _LOG_ROOT_TAU)
    logprobs = torch.where(actions.abs() < 1, inside, torch.special.log_ndtr(-actions * z))
    return logprobs.sum(1), (log_std + (_LOG_ROOT_TAU + 0.5)).sum().expand(len(mean))


class _Batch(NamedTuple):
    features: Tensor
    actions: Tensor
    logprobs: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor


class Ppo:
    def __init__(
        self,
        config: GymConfig,
        agent: Agent,
        features: int,
        generator: torch.Generator,
        threads: int | None,
    ) -> None:
        self._algorithm, train = config.algorithm, config.train
        self._agent, self._generator, self._threads = agent, generator, threads
        self._batch_size = given(train.batch_size)
        self._objective = rlfuse.PPO(clip_low=self._algorithm.clip, clip_high=self._algorithm.clip)
        self._critic = Mlp((features, *config.model.hidden, 1), generator, last_gain=1.0)
        max_norm = given(train.max_grad_norm)
        self._policy_descent = Descent(agent.actor.parameters(), given(train.lr), max_norm)
        self._critic_descent = Descent(self._critic.parameters(), train.critic_lr, max_norm)
        self._group_returns: dict[str, float] = {}

    def update(self, experience: Sequence[Experience]) -> Update:
        """The experience must come from the present weights, which score it as the old policy."""
        steps, tally = Transitions.join([one.transitions for one in experience]), Tally()
        with learning(self._threads):
            batch = self._prepare(steps, self._row_weights(experience))
            count = len(steps.rewards)
            for _ in range(given(self._algorithm.epochs)):
                order = torch.randperm(count, generator=self._generator)
                for rows in order.tensor_split(math.ceil(count / self._batch_size)):
                    part = _Batch(*(x.index_select(0, rows) for x in batch))
                    self._learn(steps.states[rows.numpy()], part, tally)
        return tally.update({})

    @torch.no_grad()
    def _prepare(self, steps: Transitions, weights: Tensor) -> _Batch:
        actions, features = torch.from_numpy(steps.actions), self._agent.features(steps.states)
        advantages, returns = rlfuse.gae(
            torch.from_numpy(steps.rewards),
            self._critic(features)[:, 0],
            gamma=self._algorithm.gamma,
            lam=given(self._algorithm.lam),
            next_values=self._critic(self._agent.features(steps.next_states))[:, 0],
            terminated=torch.from_numpy(steps.terminated),
            truncated=torch.from_numpy(steps.cut),
        )
        if len(advantages) > 1:  # whitening would erase a lone one
            advantages = rlfuse.masked_whiten(advantages)
        logprobs, _ = self._agent.judge(steps.states, actions)
        return _Batch(features, actions, logprobs, advantages, returns, weights)

    def _learn(self, states: np.ndarray, part: _Batch, tally: Tally) -> None:
        logprobs, entropy = self._agent.judge(states, part.actions)
        policy = rlfuse.policy_loss(
            logprobs,
            part.logprobs,
            part.advantages,
            objective=self._objective,
            token_weights=part.weights,
        )
        loss = policy.loss
        if self._algorithm.entropy_coef:
            loss = loss + self._algorithm.entropy_coef * ascent_loss(entropy)
        critic = rlfuse.value_loss(self._critic(part.features).view(-1), part.returns)
        tally.add(
            policy_norm=self._policy_descent.step(loss),
            critic_norm=self._critic_descent.step(critic.loss),
            policy_loss=loss,
            critic_loss=critic.loss,
            entropy=entropy.detach().mean(),
            approx_kl=policy.metrics["approx_kl"],
            clip_fraction=policy.metrics["clip_fraction"],
        )

    def _row_weights(self, experience: Sequence[Experience]) -> Tensor:
        sizes = torch.tensor([len(one.transitions.rewards) for one in experience])
        if self._algorithm.robustness_coef is None:
            return torch.ones(int(sizes.sum()))
        standings = self._standings(experience)
        numbers = {group: number for number, group in enumerate(standings)}
        groups = torch.tensor([numbers[one.group] for one in experience]).repeat_interleave(sizes)
        return rlfuse.robust_weights(
            torch.tensor(list(standings.values()))[groups],
            groups,
            robustness_coef=self._algorithm.robustness_coef,
        )

    def _standings(self, experience: Sequence[Experience]) -> dict[str, float]:
        """Each group's latest mean return or, until all have one, its mean reward a step."""
        returns: dict[str, list[float]] = defaultdict(list)
        rewards: dict[str, list[float]] = defaultdict(list)
        for one in experience:
            returns[one.group] += one.returns
            rewards[one.group] += one.transitions.rewards.tolist()
        self._group_returns |= {group: fmean(ended) for group, ended in returns.items() if ended}
        if rewards.keys() <= self._group_returns.keys():
            return {group: self._group_returns[group] for group in rewards}
        return {group: fmean(steps) for group, steps in rewards.items()}

    def state_dict(self) -> State:
        return {
            "actor": snapshot(self._agent.actor),
            "critic": snapshot(self._critic),
            "policy_adam": self._policy_descent.state_dict(),
            "critic_adam": self._critic_descent.state_dict(),
            "generator": self._generator.get_state(),
            "group_returns": dict(self._group_returns),
        }

    def load_state_dict(self, state: State) -> None:
        self._agent.actor.load_state_dict(state["actor"])
        self._critic.load_state_dict(state["critic"])
        self._policy_descent.load_state_dict(state["policy_adam"])
        self._critic_descent.load_state_dict(state["critic_adam"])
        self._generator.set_state(state["generator"].clone())
        self._group_returns = dict(state["group_returns"])
