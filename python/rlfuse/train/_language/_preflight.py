"""Checks that need the model's tokenizer and config, but not its weights."""

from collections.abc import Sequence
from itertools import chain

from rlfuse.data import Task
from rlfuse.rollout._checkpoint import context_length, load_tokenizer, locate_model
from rlfuse.rollout._prompts import Prompter
from rlfuse.train._language._config import Config


def fitting_tasks(
    config: Config, train: Sequence[Task], val: Sequence[Task]
) -> tuple[Sequence[Task], Sequence[Task], list[str]]:
    """Return the tasks whose prompts suit the model, and what to tell the user of the others."""
    model_path = locate_model(config.model.path)
    limit = context_length(model_path)
    prompter = Prompter(load_tokenizer(model_path), config.data)
    answer = config.rollout.max_new_tokens or 0
    for task in chain(val, train):
        length = len(prompter.encode(task))
        if length == 0:
            raise ValueError(f"{task.origin}: the tokenizer of {model_path} gives no tokens for it")
        if limit is not None and length + answer > limit:
            raise ValueError(
                f"{task.origin}: a prompt of {length} tokens and rollout.max_new_tokens={answer} "
                f"don't fit the model's {limit} positions"
            )
    return train, val, []
