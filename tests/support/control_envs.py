"""Small environments whose right answers are known. `spec(name)` is an `env.id`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def spec(name):
    return f"{__file__}:{name}"


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


class Aim(gym.Env):
    """One step, which earns `bonus - (action - target)^2`. The state hides the variant."""

    observation_space = box([0], [1])

    def __init__(self, target=0.0, bonus=0.0, low=-2.0, high=2.0):
        self.action_space = box([low], [high])
        self.target, self.bonus = target, bonus

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.bonus - (action[0] - self.target) ** 2
        return np.ones(1, np.float32), reward, True, False, {}


class Treadmill(gym.Env):
    """Every step earns `reward`. It counts its steps in one array, which it reuses."""

    observation_space = box([0], [np.inf])
    action_space = box([-1], [1])

    def __init__(self, ends_after=None, reward=1.0):
        self.ends_after, self.reward, self.clock = ends_after, reward, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.clock[0] = 0
        return self.clock, {}

    def step(self, action):
        self.clock += 1
        return self.clock, self.reward, self.clock[0] == self.ends_after, False, {}


class Odd(Treadmill):
    def __init__(self, observations="box", actions="box"):
        super().__init__()
        kinds = {
            "box": box([-1], [1]),
            "wide": box([-1, -1], [1, 1]),
            "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
            "unbounded": box([-np.inf], [np.inf]),
            "integers": box([0], [5], np.int64),
            "multi": spaces.MultiDiscrete([2, 3]),
        }
        self.observation_space, self.action_space = kinds[observations], kinds[actions]


def nothing():
    return None
