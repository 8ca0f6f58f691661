"""The sections of a language model's config. The defaults are the arithmetic demo."""

from dataclasses import dataclass, field

from rlfuse.config._algorithm import AlgorithmSection
from rlfuse.config._data import DataSection
from rlfuse.config._env import EnvSection
from rlfuse.config._episode import EpisodeSection
from rlfuse.config._keys import refuse
from rlfuse.config._log import LogSection
from rlfuse.config._loop import RunSection
from rlfuse.config._model import ModelSection
from rlfuse.config._reward import RewardSection
from rlfuse.config._rollout import RolloutSection
from rlfuse.config._tools import ToolsSection
from rlfuse.config._train import TrainSection


@dataclass
class LanguageConfig:
    model: ModelSection = field(default_factory=ModelSection)
    data: DataSection = field(default_factory=DataSection)
    algorithm: AlgorithmSection = field(default_factory=AlgorithmSection)
    reward: RewardSection = field(default_factory=RewardSection)
    rollout: RolloutSection = field(default_factory=RolloutSection)
    env: EnvSection = field(default_factory=EnvSection)
    tools: ToolsSection = field(default_factory=ToolsSection)
    episode: EpisodeSection = field(default_factory=EpisodeSection)
    train: TrainSection = field(default_factory=TrainSection)
    run: RunSection = field(default_factory=RunSection)
    log: LogSection = field(default_factory=LogSection)

    @property
    def has_episodes(self) -> bool:
        return bool(self.env.name or self.tools.command)

    def resolve(self) -> None:
        if self.env.name and self.tools.command:
            raise ValueError("env.name and tools.command can't both be set")
        if not self.env.name:
            refuse(self.env, None, "applies only with env.name", prefix="env.")
        if not self.tools.command:
            refuse(self.tools, None, "applies only with tools.command", prefix="tools.")
        if not self.has_episodes:
            refuse(
                self.episode, None, "applies only with env.name or tools.command", prefix="episode."
            )
        if self.rollout.replay_support:
            if self.train.sample_below not in (None, TrainSection.sample_below):
                raise ValueError(
                    "train.sample_below doesn't apply with rollout.replay_support: the gradient "
                    "over the sampler's kept tokens is sparse already, and exact"
                )
            self.train.sample_below = None
        if self.episode.placement != EpisodeSection.placement and self.algorithm.advantage != "gae":
            raise ValueError(
                "episode.placement applies only with a critic, as in ppo: "
                f"{self.algorithm.name} credits an episode as a whole"
            )
