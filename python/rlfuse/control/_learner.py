"""The learner of a small network, for the Ray loop and for a caller's own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rlfuse.config import OFF_POLICY, GymConfig
from rlfuse.control._networks import Actor
from rlfuse.control._off_policy import OffPolicy, Sac, Td3
from rlfuse.control._policy import Design, read_policy, write_policy
from rlfuse.control._ppo import Ppo, VectorAgent
from rlfuse.control._records import Experience
from rlfuse.control._spaces import Actions, Choices, States
from rlfuse.train import State, Update


def design_for(config: GymConfig, states: States, actions: Actions) -> Design:
    algorithm = config.algorithm
    if algorithm.name in OFF_POLICY and isinstance(actions, Choices):
        raise ValueError(
            f"{algorithm.name} needs continuous actions (a Box), but these are discrete: use ppo"
        )
    return Design(
        family=algorithm.family,
        states=states,
        actions=actions,
        hidden=tuple(config.model.hidden),
        noise=algorithm.exploration_noise or 0.0,
    )


def new_actor(config: GymConfig, design: Design) -> tuple[Actor, torch.Generator]:
    """Return the untrained policy, and the generator of all else that the learner draws."""
    generator = torch.Generator().manual_seed(config.run.seed)
    return Actor(design, generator), generator


class ControlLearner:
    """It runs on the CPU, where networks this small are quicker than a GPU's launches."""

    def __init__(self, config: GymConfig, design: Design) -> None:
        self._design = design
        self._actor, generator = new_actor(config, design)
        if config.model.path:
            saved, weights = read_policy(config.model.path)
            self._check(saved, f"model.path: {config.model.path}")
            self._actor.load_arrays(weights)
        self._method: Ppo | OffPolicy
        if design.family == "ppo":
            agent = VectorAgent(design, self._actor)
            self._method = Ppo(config, agent, design.states.size, generator, config.train.threads)
        else:
            kind = Sac if design.family == "sac" else Td3
            self._method = kind(config, design, self._actor, generator)

    def update(self, experience: Sequence[Experience]) -> Update:
        return self._method.update(experience)

    def weights(self) -> dict[str, np.ndarray]:
        return self._actor.arrays()

    def sleep(self) -> None:
        """It holds no GPU memory."""

    def state_dict(self) -> State:
        return {"design": self._design.state_dict(), **self._method.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._check(Design.from_state(state["design"]), "the checkpoint")
        self._method.load_state_dict(state)

    def save(self, folder: Path) -> None:
        write_policy(folder, self._design, self.weights())

    def _check(self, saved: Design, source: str) -> None:
        ours, theirs = vars(self._design), vars(replace(saved, noise=self._design.noise))
        for name in ours:
            if ours[name] != theirs[name]:
                raise ValueError(
                    f"{source} has a policy with {name} {theirs[name]}, but this one needs "
                    f"{ours[name]}"
                )
