"""Checks that need the model's tokenizer and config, but not its weights."""

from pathlib import Path

from rlfuse.rollout._checkpoint import context_length, load_tokenizer
from rlfuse.rollout._prompts import encode_prompt
from rlfuse.train._plan import Plan


def locate_model(name: str) -> str:
    """Return a hub name as it is, and a folder as a path that holds in any working directory."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"model.path: {name} isn't a folder")
    return name


def check_prompts(model_path: str, plan: Plan) -> None:
    """Raise now, not hours in, if a prompt that the run will use doesn't suit the model."""
    limit = context_length(model_path)
    tokenizer = load_tokenizer(model_path)
    answer = plan.sampling.max_new_tokens
    for task in plan.tasks_used():
        length = len(encode_prompt(tokenizer, task))
        if length == 0:
            raise ValueError(f"{task.origin}: the tokenizer of {model_path} gives no tokens for it")
        if limit is not None and length + answer > limit:
            raise ValueError(
                f"{task.origin}: a prompt of {length} tokens and rollout.max_new_tokens={answer} "
                f"don't fit the model's {limit} positions"
            )
