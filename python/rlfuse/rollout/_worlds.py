"""Choose what answers the model in episodes."""

from rlfuse.config import EnvSection, EpisodeSection, ToolsSection
from rlfuse.rollout._episodes._world import World
from rlfuse.rollout.environments._agentgym import AgentGym
from rlfuse.rollout.environments._dialects import DIALECTS
from rlfuse.rollout.environments._hosted import Host
from rlfuse.rollout.environments._world import EnvironmentWorld


def make_world(env: EnvSection, tools: ToolsSection, limits: EpisodeSection) -> World:
    if tools.command:
        from rlfuse.rollout._tools._world import ToolWorld  # the MCP SDK is an extra

        return ToolWorld(tools, limits)
    provider = AgentGym(env, limits) if env.name in DIALECTS else Host(env, limits)
    return EnvironmentWorld(provider, env, limits)
