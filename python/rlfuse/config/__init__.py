"""A run's config: its keys, how they are read, and what follows from them."""

from rlfuse.config._algorithm import STALE_IMPORTANCE_CAP, AlgorithmSection
from rlfuse.config._data import ARITHMETIC, PLACEHOLDER, DataSection
from rlfuse.config._env import AGENTGYM_NAMES, PORT, EnvSection
from rlfuse.config._episode import EpisodeSection
from rlfuse.config._gym import (
    EPISODE_STEPS,
    OFF_POLICY,
    GymAlgorithmSection,
    GymConfig,
    GymEnvSection,
    given,
)
from rlfuse.config._keys import refuse
from rlfuse.config._language import LanguageConfig
from rlfuse.config._log import EvalSection, EvalSettings
from rlfuse.config._loop import LoopSection, Settings
from rlfuse.config._model import ALL_LINEAR, FLASH, ModelSection
from rlfuse.config._presets import (
    ALGORITHMS,
    BY_MAX_LENGTH,
    GROUP_ADVANTAGES,
    OBJECTIVES,
    user_function,
)
from rlfuse.config._reward import (
    BUILT_IN_TIMEOUT,
    DEFAULT_CACHE_SIZE,
    DEFAULT_WORKERS,
    OWN_TIMEOUT,
    RewardSection,
    is_number,
    read_parts,
)
from rlfuse.config._rollout import RolloutSection
from rlfuse.config._schema import Schema, schema_for
from rlfuse.config._settings import (
    ConfigSource,
    build_config,
    build_from,
    config_yaml,
    read_settings,
)
from rlfuse.config._tools import ToolsSection
from rlfuse.config._train import TrainSection

__all__: list[str] = []
