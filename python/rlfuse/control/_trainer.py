"""The learners behind a few methods, for callers who own the loop."""

import os
from collections import deque
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from rlfuse.config import GymConfig
from rlfuse.control._learner import ControlLearner, design_for
from rlfuse.control._policy import Policy, choose, random_action
from rlfuse.control._records import Experience
from rlfuse.control._spaces import Actions, States, read_reward
from rlfuse.control._streams import RECENT, GroupId, Row, Stream
from rlfuse.train import State, Update, read_state, write_state


class Brain(Protocol):
    """A policy and its learner."""

    @property
    def actions(self) -> Actions: ...

    def encode(self, state: Any, what: str) -> Any:
        """Check a state, and return a copy in the form that the policy reads."""

    def choose(self, state: Any, rng: np.random.Generator | None) -> np.ndarray: ...

    def update(self, experience: Sequence[Experience]) -> Update: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class VectorBrain(ControlLearner):
    def __init__(self, config: GymConfig, states: States, actions: Actions) -> None:
        design = design_for(config, states, actions)
        super().__init__(config, design)
        self.actions = actions
        # Views of the parameters, which every update and load changes in place.
        live = {name: x.detach().numpy() for name, x in self._actor.named_parameters()}
        self._policy = Policy(design, live)

    def encode(self, state: Any, what: str) -> np.ndarray:
        return self._design.states.encode(state, what)

    def choose(self, state: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return choose(self._policy, state, rng)


class Trainer:
    """Made by `create_ppo_trainer` and its siblings. It is for one thread at a time."""

    def __init__(self, config: GymConfig, brain: Brain) -> None:
        self._algorithm, self._brain = config.algorithm, brain
        self._rng = np.random.default_rng(config.run.seed)
        self._streams: dict[GroupId, Stream] = {}
        self._recent: deque[float] = deque(maxlen=RECENT)
        self._counts = {"experiences": 0, "episodes": 0, "updates": 0}
        self._last_update: dict[str, float] = {}

    def act(self, state: Any, *, greedy: bool = False) -> Any:
        """Return an action as the environment takes it. It explores unless `greedy`."""
        encoded, actions = self._brain.encode(state, "state"), self._brain.actions
        if not greedy and self._counts["experiences"] < (self._algorithm.random_steps or 0):
            return actions.decode(random_action(actions, self._rng))
        return actions.decode(self._brain.choose(encoded, None if greedy else self._rng))

    def add_experience(
        self,
        state: Any,
        action: Any,
        reward: float,
        done: bool,
        group_id: GroupId = None,
        next_state: Any = None,
        truncated: bool = False,
    ) -> None:
        """Record one step. Each `group_id` is a sequence of episodes of its own.

        `done` is a terminal state, unless `truncated`: a time limit, which needs `next_state` to
        bootstrap from. Otherwise `next_state` defaults to the group's next `state`.
        """
        done, truncated = _flag("done", done), _flag("truncated", truncated)
        if truncated and next_state is None:
            raise ValueError("next_state must be given with truncated, to bootstrap from, got None")
        state = self._brain.encode(state, "state")
        if next_state is not None:
            next_state = self._brain.encode(next_state, "next_state")
        elif done:
            next_state = state  # a terminal state's value is never used
        action, reward = self._brain.actions.encode(action), read_reward(reward)
        row = Row(state, action, reward, next_state, done and not truncated, done or truncated)
        stream = self._streams.setdefault(_group(group_id), Stream())
        stream.add(row)
        self._counts["experiences"] += 1
        if row.cut:
            self._counts["episodes"] += 1
            self._recent.append(stream.recent[-1])

    def update_policy(self) -> dict[str, float]:
        """Learn from the steps added since the last call, and return that update's metrics."""
        found = (stream.experience(group) for group, stream in self._streams.items())
        if not (experience := [one for one in found if one]):
            return {"loss": 0.0, "grad_norm": 0.0, "updates": 0}
        update = self._brain.update(experience)
        for stream in self._streams.values():
            stream.forget_experience()
        self._counts["updates"] += int(update.metrics["updates"])
        self._last_update = {"loss": update.loss, "grad_norm": update.grad_norm, **update.metrics}
        return dict(self._last_update)

    def get_training_stats(self) -> dict[str, Any]:
        """Totals so far, mean returns of the last 100 episodes, and the last update's metrics."""
        groups = {group: fmean(one.recent) for group, one in self._streams.items() if one.recent}
        return {
            "algorithm": self._algorithm.name,
            **self._counts,
            "pending": sum(len(stream.rows) for stream in self._streams.values()),
            "mean_return": fmean(self._recent) if self._recent else None,
            "group_returns": groups,
            "worst_group": min(groups, key=groups.__getitem__, default=None),
            "last_update": dict(self._last_update),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that later actions and updates depend on to one file, whole or not at all."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {
            "trainer": self._kind(),
            "learner": self._brain.state_dict(),
            "rng": self._rng.bit_generator.state,
            "streams": [[group, stream.state_dict()] for group, stream in self._streams.items()],
            "recent": list(self._recent),
            "counts": self._counts,
            "last_update": self._last_update,
        }
        write_state(path, state)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved trainer with the same spaces and networks. Options stay this one's."""
        state = read_state(Path(path).expanduser())
        if state.get("trainer") != self._kind():
            found = f"a {state['trainer']} trainer" if "trainer" in state else "no saved trainer"
            raise ValueError(f"{path} holds {found}, but this is a {self._kind()} trainer")
        self._brain.load_state_dict(state["learner"])
        self._rng.bit_generator.state = state["rng"]
        self._streams = {group: Stream.from_state(one) for group, one in state["streams"]}
        self._recent = deque(state["recent"], RECENT)
        self._counts, self._last_update = state["counts"], state["last_update"]

    def _kind(self) -> str:
        return self._algorithm.family if isinstance(self._brain, VectorBrain) else "language-model"


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or np.ndim(value) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _group(value: Any) -> GroupId:
    if isinstance(value, Integral):
        return int(value)
    if not isinstance(value, str | None):
        raise TypeError(f"group_id must be text, an integer or None, got {value!r}")
    return value if value is None else str(value)
