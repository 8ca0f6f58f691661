"""Choose what answers the model in episodes."""

from rlfuse.rollout._episodes._config import EpisodeConfig
from rlfuse.rollout._episodes._world import World
from rlfuse.rollout._tools._config import ToolsConfig
from rlfuse.rollout.environments._agentgym import AgentGym
from rlfuse.rollout.environments._config import EnvConfig
from rlfuse.rollout.environments._dialects import DIALECTS
from rlfuse.rollout.environments._hosted import Host
from rlfuse.rollout.environments._world import EnvironmentWorld


def make_world(env: EnvConfig, tools: ToolsConfig, limits: EpisodeConfig) -> World:
    if tools.command:
        from rlfuse.rollout._tools._world import ToolWorld  # the MCP SDK is an extra

        return ToolWorld(tools, limits)
    provider = AgentGym(env, limits) if env.name in DIALECTS else Host(env, limits)
    return EnvironmentWorld(provider, env, limits)
