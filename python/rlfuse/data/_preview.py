"""What `rlfuse data` prints."""

from collections.abc import Iterator
from typing import Any

from rlfuse.config import DataSection
from rlfuse.data._splits import read_splits
from rlfuse.data._template import prompt_messages


def preview(config: DataSection) -> Iterator[dict[str, Any]]:
    """Yield each task of `config.train`: its prompt as the trainer sends it, and its answer."""
    train, _ = read_splits(config)
    for task in train:
        prompt = prompt_messages(task, config.system_prompt, config.prompt_template)
        yield {"prompt": prompt, "answer": task.answer}
