"""The sections of a language model's config. The defaults are the arithmetic demo."""

from dataclasses import dataclass, field

from rlfuse._keys import refuse
from rlfuse.data._config import DataConfig
from rlfuse.rewards._config import RewardConfig
from rlfuse.rollout._config import RolloutConfig
from rlfuse.rollout._episodes._config import EpisodeConfig
from rlfuse.rollout._model_config import ModelConfig
from rlfuse.rollout._tools._config import ToolsConfig
from rlfuse.rollout.environments._config import EnvConfig
from rlfuse.train._learning._algorithm_config import AlgorithmConfig
from rlfuse.train._learning._config import TrainConfig
from rlfuse.train._loop_config import RunConfig
from rlfuse.train._reports._config import LogConfig


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    tools: ToolsConfig = field(default_factory=ToolsConfig)
    episode: EpisodeConfig = field(default_factory=EpisodeConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)
    log: LogConfig = field(default_factory=LogConfig)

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
            if self.train.sample_below not in (None, TrainConfig.sample_below):
                raise ValueError(
                    "train.sample_below doesn't apply with rollout.replay_support: the gradient "
                    "over the sampler's kept tokens is sparse already, and exact"
                )
            self.train.sample_below = None
        if self.episode.placement != EpisodeConfig.placement and self.algorithm.advantage != "gae":
            raise ValueError(
                "episode.placement applies only with a critic, as in ppo: "
                f"{self.algorithm.name} credits an episode as a whole"
            )
