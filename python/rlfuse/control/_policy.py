"""The policy that acts. It is numpy, as one state through a small network is all overhead."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlfuse.control._spaces import Actions, Bounds, Choices, States
from rlfuse.train import State, read_state, write_state

LOG_STD_RANGE = (-20.0, 2.0)  # of SAC's Gaussian
_FILE = "policy.pt"


@dataclass(frozen=True, kw_only=True)
class Design:
    """A policy, but for its weights."""

    family: str  # ppo, sac or td3
    states: States
    actions: Actions
    hidden: tuple[int, ...]
    noise: float = 0.0  # TD3's, in exploring

    @property
    def widths(self) -> tuple[int, ...]:
        """SAC's network gives a mean and a log std."""
        return self.states.size, *self.hidden, self.actions.size * (1 + (self.family == "sac"))

    def state_dict(self) -> State:
        return asdict(self)

    @classmethod
    def from_state(cls, state: State) -> "Design":
        kind = Choices if "options" in state["actions"] else Bounds
        spaces = {"states": States(**state["states"]), "actions": kind(**state["actions"])}
        return cls(**{**state, **spaces})


class Policy:
    """A trained network, from `load_policy`."""

    def __init__(self, design: Design, weights: Mapping[str, np.ndarray]) -> None:
        self._design, self._weights = design, weights
        depth = range(len(design.hidden) + 1)
        self._layers = [(weights[f"weights.{i}"], weights[f"biases.{i}"][0]) for i in depth]

    def act(self, state: Any) -> Any:
        """Return the likeliest action, as the environment takes it."""
        return self._design.actions.decode(choose(self, self._design.states.encode(state), None))

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        for weight, bias in self._layers[:-1]:
            x = x @ weight + bias
            x = np.tanh(x) if self._design.family == "ppo" else np.maximum(x, 0)
        weight, bias = self._layers[-1]
        return x @ weight + bias


def choose(policy: Policy, state: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Return an action as networks know it: drawn with `rng`, or the likeliest."""
    design, outputs = policy._design, policy._outputs(state)
    size = design.actions.size
    if isinstance(design.actions, Choices):
        best: Any = np.argmax(outputs if rng is None else outputs + rng.gumbel(size=size))
        return best
    noise = np.float32(0) if rng is None else rng.standard_normal(size, np.float32)
    if design.family == "sac":
        return np.tanh(outputs[:size] + np.exp(outputs[size:].clip(*LOG_STD_RANGE)) * noise)
    if design.family == "td3":
        return (np.tanh(outputs) + design.noise * noise).clip(-1, 1)
    return (outputs + np.exp(policy._weights["log_std"]) * noise).clip(-1, 1)


def random_action(actions: Actions, rng: np.random.Generator) -> np.ndarray:
    """Only SAC and TD3 begin at random, so actions are continuous."""
    return rng.uniform(-1, 1, actions.size).astype(np.float32)


def write_policy(folder: Path, design: Design, weights: Mapping[str, np.ndarray]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    write_state(folder / _FILE, {"design": design.state_dict(), "weights": tensors})


def read_policy(folder: str | os.PathLike[str]) -> tuple[Design, dict[str, np.ndarray]]:
    file = Path(folder).expanduser() / _FILE
    if not file.is_file():
        raise ValueError(f"{folder} has no {_FILE}: expected the model folder of a Gymnasium run")
    state = read_state(file)
    if state.keys() != {"design", "weights"}:
        raise ValueError(f"{file} isn't a saved policy")
    weights = {name: tensor.numpy().copy() for name, tensor in state["weights"].items()}
    return Design.from_state(state["design"]), weights


def load_policy(folder: str | os.PathLike[str]) -> Policy:
    """Load the `model` folder of a Gymnasium run."""
    return Policy(*read_policy(folder))
