"""A run's config: its keys, how they are read, and what follows from them."""

from rlfuse.config._algorithm import (
    ALGORITHMS,
    BY_MAX_LENGTH,
    GROUP_ADVANTAGES,
    STALE_IMPORTANCE_CAP,
    AlgorithmSection,
    user_function,
)
from rlfuse.config._common import Config, EvalConfig, EvalSection, LoopSection
from rlfuse.config._gym import (
    EPISODE_STEPS,
    OFF_POLICY,
    GymAlgorithmSection,
    GymConfig,
    GymEnvSection,
    given,
)
from rlfuse.config._keys import Schema, refuse, values_of
from rlfuse.config._language import (
    AGENTGYM_NAMES,
    ALL_LINEAR,
    ANSWER_TOKENS,
    ARITHMETIC,
    BUILT_IN_TIMEOUT,
    DEFAULT_CACHE_SIZE,
    DEFAULT_WORKERS,
    FLASH,
    OPENENV,
    OWN_TIMEOUT,
    PLACEHOLDER,
    PORT,
    DataSection,
    EnvSection,
    EpisodeSection,
    LanguageConfig,
    ModelSection,
    RewardSection,
    RolloutSection,
    ToolServer,
    ToolsSection,
    TrainSection,
    is_number,
    read_parts,
    read_servers,
)
from rlfuse.config._loading import (
    GIVEN_FILE,
    KINDS,
    RESOLVED_FILE,
    ConfigSource,
    build_config,
    config_yaml,
    eval_options,
    parse_config,
    read_resolved,
    read_settings,
    schema_for,
    without_unused,
)

__all__: list[str] = []
