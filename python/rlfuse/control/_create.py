"""Make a `Trainer` from spaces and keyword options."""

from dataclasses import fields
from typing import Any

import numpy as np

from rlfuse.config import OFF_POLICY, GymAlgorithmSection, GymConfig, build_config
from rlfuse.control._spaces import Choices, read_actions, read_states
from rlfuse.control._trainer import Trainer, VectorBrain

_KEYS = {
    **{
        one.name: f"algorithm.{one.name}"
        for one in fields(GymAlgorithmSection)
        if one.name != "name"
    },
    **{
        name: f"train.{name}"
        for name in ("lr", "critic_lr", "batch_size", "max_grad_norm", "threads")
    },
    "hidden": "model.hidden",
    "seed": "run.seed",
}
_LANGUAGE_OPTIONS = ("model", "tokenizer", "instruction")
_LANGUAGE_DEFAULTS = {"lr": 1e-5, "batch_size": 8, "epochs": 2}


def create_ppo_trainer(
    observation_space: Any = None, action_space: Any = None, **options: Any
) -> Trainer:
    """PPO, for discrete or continuous actions. With `robustness_coef` it is the group-robust form.

    `observation_space` is a Gymnasium space, a vector's length, or the keys of a dict of numbers.
    `action_space` is a Gymnasium space, a number of choices, or their names. `options` are the
    `algorithm` keys of a Gymnasium run, `lr`, `critic_lr`, `batch_size`, `max_grad_norm`,
    `threads`, `hidden` and `seed`.

    With `model` (a hub name, a folder, or a loaded model and its `tokenizer`) the policy is that
    language model. It reads `instruction` and the state, and needs no `observation_space`.
    """
    name = "ppo" if options.get("robustness_coef") is None else "robust_grpo"
    return _create(name, observation_space, action_space, options)


def create_grpo_trainer(
    observation_space: Any = None, action_space: Any = None, **options: Any
) -> Trainer:
    """Group *Robust* Policy Optimization, not the group-relative GRPO of language models.

    It is PPO with `robustness_coef` more weight on the `group_id` with the lowest return. The
    arguments are those of `create_ppo_trainer`.
    """
    return _create("robust_grpo", observation_space, action_space, options)


def create_sac_trainer(observation_space: Any, action_space: Any, **options: Any) -> Trainer:
    """SAC, for a bounded Box of actions. The arguments are `create_ppo_trainer`'s, less `model`."""
    return _create("sac", observation_space, action_space, options)


def create_td3_trainer(observation_space: Any, action_space: Any, **options: Any) -> Trainer:
    """TD3, for a bounded Box of actions. The arguments are `create_ppo_trainer`'s, less `model`."""
    return _create("td3", observation_space, action_space, options)


def _create(name: str, states: Any, actions: Any, options: dict[str, Any]) -> Trainer:
    model, tokenizer, instruction = (options.pop(key, None) for key in _LANGUAGE_OPTIONS)
    actions = read_actions(actions)
    if model is None:
        if tokenizer is not None or instruction is not None:
            raise ValueError("tokenizer and instruction are for a language model: give model too")
        config = _config(name, options)
        return Trainer(config, VectorBrain(config, read_states(states), actions))

    if name in OFF_POLICY:
        raise ValueError(f"model is for PPO and GRPO: {name} needs continuous actions")
    if not isinstance(actions, Choices) or not isinstance(actions.options[0], str):
        raise ValueError("action_space must be a list of names for a language model to pick among")
    config = _config(name, _LANGUAGE_DEFAULTS | options)
    from rlfuse.control._language import INSTRUCTION, LanguageBrain  # transformers takes seconds

    brain = LanguageBrain(
        config,
        None if states is None else read_states(states),
        actions,
        model=model,
        tokenizer=tokenizer,
        instruction=INSTRUCTION if instruction is None else instruction,
        threads=options.get("threads"),
    )
    return Trainer(config, brain)


def _config(name: str, options: dict[str, Any]) -> GymConfig:
    if unknown := [option for option in options if option not in _KEYS]:
        known = ", ".join([*_KEYS, *_LANGUAGE_OPTIONS])
        raise TypeError(f"unknown option {unknown[0]}; the options are {known}")
    settings = {_KEYS[option]: np.asarray(value).tolist() for option, value in options.items()}
    # The id only selects the schema.
    config: GymConfig = build_config({"env.id": "none", "algorithm.name": name, **settings})
    return config
