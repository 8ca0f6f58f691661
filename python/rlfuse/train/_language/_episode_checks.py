"""What the driver checks of episodes' settings, before any process starts."""

import copy
import importlib.util
import inspect
import os
from typing import Any

from rlfuse import _user_code
from rlfuse.config import LanguageConfig
from rlfuse.rollout import locate_command


def located(config: LanguageConfig) -> LanguageConfig:
    """Return a copy whose files and programs exist, and are named for any working directory."""
    config = copy.deepcopy(config)
    env, tools, episode = config.env, config.tools, config.episode
    if env.name and _user_code.is_spec(env.name):
        env.name = _own("env.name", env.name, **env.kwargs)
        _check_methods(env.name)
    env.action_parser = _own("env.action_parser", env.action_parser, "text")
    tools.format = _own("tools.format", tools.format, "text")
    if env.prompt:
        env.prompt = _own("env.prompt", env.prompt, messages=None, observation=None)
    if episode.turn_reward:
        keywords = dict.fromkeys(["task", "messages", "reward", "done"])
        episode.turn_reward = _own("episode.turn_reward", episode.turn_reward, **keywords)
    if tools.command:
        if importlib.util.find_spec("mcp") is None:
            raise ValueError("tools.command needs the MCP SDK: pip install 'rlfuse[agents]'")
        tools.command = locate_command(tools.command, "tools.command")
        if missing := [name for name in tools.pass_env if name not in os.environ]:
            raise ValueError(f"tools.pass_env: {missing[0]} isn't set")
    return config


def token_limit(config: LanguageConfig) -> int | None:
    from rlfuse.rollout import context_length, locate_model

    chosen, positions = config.episode.max_tokens, context_length(locate_model(config.model.path))
    if chosen and positions and chosen > positions:
        raise ValueError(f"episode.max_tokens={chosen} exceeds the model's {positions} positions")
    return chosen or positions


def _own(key: str, spec: str, /, *arguments: str, **keywords: Any) -> str:
    """Check that a user's object can be called like this. A built-in's name passes as it is."""
    if not _user_code.is_spec(spec):
        return spec
    own = _user_code.load(spec, key)
    if not (key == "env.prompt" and isinstance(own, str)):
        try:
            inspect.signature(own).bind(*arguments, **keywords)
        except TypeError as error:
            names = ", ".join([*arguments, *(f"{name}=" for name in keywords)])
            raise ValueError(f"{key}: {spec} must be callable with ({names}): {error}") from None
    return _user_code.absolute_spec(spec)


def _check_methods(spec: str) -> None:
    own = _user_code.load(spec, "env.name")
    if inspect.isclass(own) and not (hasattr(own, "reset") and hasattr(own, "step")):
        raise ValueError(f"env.name: {spec} needs the methods reset(task, seed) and step(action)")
