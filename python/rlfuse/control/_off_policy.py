"""SAC and TD3: twin critics that learn from replay, and a policy that climbs them."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import rlfuse
from rlfuse.config import GymConfig, given
from rlfuse.control._descent import Descent, Tally, ascent_loss, learning
from rlfuse.control._networks import Actor, Mlp, follow, snapshot
from rlfuse.control._policy import LOG_STD_RANGE, Design
from rlfuse.control._records import Experience
from rlfuse.control._replay import Replay, Sample
from rlfuse.train import State, Update


class OffPolicy(ABC):
    def __init__(
        self, config: GymConfig, design: Design, actor: Actor, generator: torch.Generator
    ) -> None:
        self._algorithm, self._train = config.algorithm, config.train
        self._actor, self._generator = actor, generator
        states, actions = design.states.size, design.actions.size
        self._critics = Mlp((states + actions, *design.hidden, 1), generator, twins=True)
        self._target_critics = copy.deepcopy(self._critics).requires_grad_(False)
        self._slow_critics: list[Tensor] = list(self._target_critics.parameters())
        self._networks = nn.ModuleDict(
            {"actor": actor, "critics": self._critics, "target_critics": self._target_critics}
        )
        max_norm = given(self._train.max_grad_norm)
        self._descents = {
            "policy": Descent(actor.parameters(), given(self._train.lr), max_norm),
            "critics": Descent(self._critics.parameters(), self._train.critic_lr, max_norm),
        }
        self._replay = Replay(given(self._algorithm.buffer_size), states, actions)
        self._updates = 0

    @abstractmethod
    def _learn(self, batch: Sample, tally: Tally) -> None:
        """Take one update."""

    def update(self, experience: Sequence[Experience]) -> Update:
        tally = Tally()
        with learning(self._train.threads):
            before = self._earned()
            for one in experience:
                self._replay.add(one.transitions)
            for _ in range(self._earned() - before):
                self._updates += 1
                batch = self._replay.sample(given(self._train.batch_size), self._generator)
                self._learn(batch, tally)
        return tally.update({"replay_size": len(self._replay)})

    def _earned(self) -> int:
        """The updates that all the steps so far pay for."""
        steps = max(self._replay.added - given(self._algorithm.random_steps), 0)
        return int(steps * given(self._algorithm.updates_per_step))

    def _fit_critics(
        self,
        batch: Sample,
        tally: Tally,
        next_actions: Tensor,
        next_logprobs: Tensor | None = None,
        alpha: float | None = None,
    ) -> None:
        result = rlfuse.twin_td_loss(
            self._critics(batch.state_actions).squeeze(2),
            _values(self._target_critics, batch.next_states, next_actions),
            batch.rewards,
            gamma=self._algorithm.gamma,
            terminated=batch.terminated,
            next_logprobs=next_logprobs,
            alpha=alpha,
        )
        tally.add(
            critic_norm=self._descents["critics"].step(result.loss),
            critic_loss=result.loss,
            mean_value=result.metrics["mean_value"],
            td_error=result.metrics["td_error"],
        )

    def _climb(self, objective: Tensor, tally: Tally) -> None:
        loss = ascent_loss(objective)
        tally.add(policy_norm=self._descents["policy"].step(loss), policy_loss=loss)

    def _follow_critics(self) -> None:
        follow(self._slow_critics, self._descents["critics"].parameters, given(self._algorithm.tau))

    def state_dict(self) -> State:
        return {
            "networks": snapshot(self._networks),
            "adam": {name: descent.state_dict() for name, descent in self._descents.items()},
            "replay": self._replay.state_dict(),
            "generator": self._generator.get_state(),
            "updates": self._updates,
        }

    def load_state_dict(self, state: State) -> None:
        self._replay.load_state_dict(state["replay"])
        self._networks.load_state_dict(state["networks"])
        for name, descent in self._descents.items():
            descent.load_state_dict(state["adam"][name])
        self._generator.set_state(state["generator"].clone())
        self._updates = state["updates"]


class Sac(OffPolicy):
    """Soft actor-critic with a tuned temperature (arXiv 1812.05905)."""

    def __init__(
        self, config: GymConfig, design: Design, actor: Actor, generator: torch.Generator
    ) -> None:
        super().__init__(config, design, actor, generator)
        self._log_alpha = nn.Parameter(torch.tensor([math.log(given(self._algorithm.alpha))]))
        self._networks.register_parameter("log_alpha", self._log_alpha)
        self._descents["alpha"] = Descent([self._log_alpha], given(self._train.lr), math.inf)
        target = self._algorithm.target_entropy
        self._target_entropy = -design.actions.size if target is None else target

    def _learn(self, batch: Sample, tally: Tally) -> None:
        alpha = math.exp(self._log_alpha.item())
        with torch.no_grad():
            next_actions, next_logprobs = self._draw(batch.next_states)
        self._fit_critics(batch, tally, next_actions, next_logprobs, alpha)

        actions, logprobs = self._draw(batch.states)
        values = _values(self._critics, batch.states, actions).min(0).values
        self._climb(values.sub(logprobs, alpha=alpha), tally)

        entropy = -logprobs.detach().mean(0, keepdim=True)
        # The slope, in ln alpha, of ln alpha (entropy - target).
        self._descents["alpha"].apply([entropy - self._target_entropy])
        self._follow_critics()
        tally.add(alpha=alpha, entropy=entropy)

    def _draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._actor(states).chunk(2, 1)
        noise = torch.randn(mean.shape, generator=self._generator)
        return squashed_gaussian(mean, log_std.clamp(*LOG_STD_RANGE), noise)


class Td3(OffPolicy):
    """Twin delayed deep deterministic policy gradient (arXiv 1802.09477)."""

    def __init__(
        self, config: GymConfig, design: Design, actor: Actor, generator: torch.Generator
    ) -> None:
        super().__init__(config, design, actor, generator)
        self._target_actor = copy.deepcopy(actor).requires_grad_(False)
        self._slow_actor: list[Tensor] = list(self._target_actor.parameters())
        self._networks["target_actor"] = self._target_actor

    def _learn(self, batch: Sample, tally: Tally) -> None:
        self._fit_critics(batch, tally, self._target_actions(batch.next_states))
        if self._updates % given(self._algorithm.policy_delay) == 0:
            pairs = torch.cat([batch.states, self._actor(batch.states).tanh()], 1)
            self._climb(self._critics.first_twin(pairs).squeeze(1), tally)
            self._follow_critics()
            follow(
                self._slow_actor, self._descents["policy"].parameters, given(self._algorithm.tau)
            )

    def _target_actions(self, states: Tensor) -> Tensor:
        actions, bound = self._target_actor(states).tanh(), given(self._algorithm.target_noise_clip)
        noise = torch.randn(actions.shape, generator=self._generator)
        noise = (noise * given(self._algorithm.target_noise)).clamp(-bound, bound)
        return (actions + noise).clamp(-1, 1)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return `tanh(mean + std * noise)` and its log-density."""
    x = torch.addcmul(mean, log_std.exp(), noise)
    # ln(1 - tanh(x)^2) is 2 (ln 2 - x - softplus(-2 x)), which stays finite where tanh rounds to 1.
    constant = -0.5 * noise.square() - (math.log(math.tau) / 2 + 2 * math.log(2))
    return x.tanh(), (constant - log_std).add(x + softplus(-2 * x), alpha=2).sum(1)


def _values(critics: Mlp, states: Tensor, actions: Tensor) -> Tensor:
    values: Tensor = critics(torch.cat([states, actions], 1))
    return values.squeeze(2)
