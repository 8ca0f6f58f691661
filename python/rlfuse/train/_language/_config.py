"""The sections of a language model's config. The defaults are the arithmetic demo."""

from dataclasses import dataclass, field

from rlfuse.data._config import DataConfig
from rlfuse.rewards._config import RewardConfig
from rlfuse.rollout._config import RolloutConfig
from rlfuse.rollout._model_config import ModelConfig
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
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)
    log: LogConfig = field(default_factory=LogConfig)
