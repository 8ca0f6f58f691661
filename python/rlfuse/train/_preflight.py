"""Check tasks against the model's tokenizer and config, without its weights."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from rlfuse.config import LanguageConfig
from rlfuse.data import Task, select
from rlfuse.rollout import (
    Chat,
    Prompter,
    ReplyParser,
    context_length,
    load_tokenizer,
    locate_model,
    short_rope_length,
    vocabulary_size,
)
from rlfuse.train._teacher import naming_teacher

_BATCH = 256
_ADDED_TOKENS = 8  # more than a tokenizer puts around a text
_ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Looks a word up",
        "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
    },
}


@dataclass(frozen=True)
class _Limit:
    tokens: float
    broken: str  # completes "their prompts ..."


def fitting_tasks(
    config: LanguageConfig, train: Sequence[Task], val: Sequence[Task]
) -> tuple[Sequence[Task], Sequence[Task], list[str]]:
    """Return the tasks whose prompts suit the model, and what to tell the user of the others."""
    if config.algorithm.group_key is not None:
        for task in train:
            domain_of(task, config.algorithm.group_key)  # raises where the column is absent
    model_path = locate_model(config.model.path)
    limit = _limit(config, positions_of(config))
    prompter = Prompter(load_tokenizer(model_path), config.data)
    val, val_notes = _fitting(val, "validation", prompter, limit)
    train, train_notes = _fitting(train, "training", prompter, limit)
    return train, val, train_notes + val_notes


def positions_of(config: LanguageConfig) -> int | None:
    """Return the most tokens that the model and any teacher take, where there is a limit."""
    limits = [context_length(locate_model(config.model.path))]
    if config.algorithm.teacher is not None:
        with naming_teacher():
            limits.append(context_length(locate_model(config.algorithm.teacher)))
    return min(filter(None, limits), default=None)


def checked_teacher(config: LanguageConfig) -> str | None:
    """Return its path, once every id is known to be the same token for it as for the student."""
    if config.algorithm.teacher is None:
        return None
    student = locate_model(config.model.path)
    ours, our_rows = load_tokenizer(student).get_vocab(), vocabulary_size(student)
    with naming_teacher():
        teacher = locate_model(config.algorithm.teacher)
        theirs, their_rows = load_tokenizer(teacher).get_vocab(), vocabulary_size(teacher)
    problem = f"algorithm.teacher: {teacher} has another vocabulary than {student}"
    if different := ours.items() ^ theirs.items():
        token, _ = min(different, key=lambda pair: pair[::-1])
        here, there = (f"id {ids[token]}" if token in ids else "no id" for ids in (ours, theirs))
        raise ValueError(f"{problem}: {token!r} has {there} in it, and {here} in the student")
    if their_rows < our_rows:
        raise ValueError(f"{problem}: it has {their_rows} rows, and the student samples {our_rows}")
    return teacher


def needs_long_rope(
    config: LanguageConfig, prompts: Sequence[Sequence[Task]] | None
) -> bool | None:
    """Samplers and learners must agree on LongRoPE's factors, so a run keeps to one set.

    `prompts` are None where they grow during a rollout. A model without LongRoPE gets None.
    """
    path, chosen = locate_model(config.model.path), config.model.long_rope
    if (short := short_rope_length(path)) is None:
        if chosen is not None:
            raise ValueError("model.long_rope would do nothing: the model has no LongRoPE")
        return None
    room = short - (config.rollout.max_new_tokens or 0)
    if config.has_episodes:
        passes = (config.episode.max_tokens or math.inf) > short
    elif prompts is None:
        passes = (config.data.max_prompt_length or math.inf) > room
    else:
        prompter = Prompter(load_tokenizer(path), config.data)
        passes = any(n > room for tasks in prompts for n in _lengths(tasks, prompter, room))
    if passes and chosen is False:
        raise ValueError(
            f"model.long_rope=false, but a prompt and its answer may pass the model's "
            f"original_max_position_embeddings={short}, where LongRoPE's short factors end"
        )
    return bool(passes or chosen)


def tool_format_notes(config: LanguageConfig) -> list[str]:
    """Raise unless the model's tool calls can be read. Its template alone decides that."""
    tokenizer, tools = load_tokenizer(locate_model(config.model.path)), config.tools
    chat = Chat(
        tokenizer,
        tools=[_ANY_TOOL],
        tool_format=tools.format,
        tool_prompt=tools.prompt,
        template_kwargs=config.data.chat_template_kwargs,
    )
    if not ReplyParser(tokenizer, (), chat).misses_calls:
        return []
    return [
        f"tools.format={tools.format} can't read calls as the model's chat template writes them, "
        "so tools may never run; in a new run, leave tools.format unset"
    ]


def locate_critic(config: LanguageConfig) -> str:
    """The critic reads the policy's token ids, so those must mean the same to it."""
    try:
        path = locate_model(str(config.algorithm.critic_path))
        vocabulary = load_tokenizer(path).get_vocab()
    except ValueError as error:
        raise ValueError(str(error).replace("model.path", "algorithm.critic_path")) from None
    policys = load_tokenizer(locate_model(config.model.path)).get_vocab()
    if not policys.items() <= vocabulary.items():
        raise ValueError(
            f"algorithm.critic_path: the tokenizer of {config.algorithm.critic_path} doesn't give "
            f"every token the id that it has in {config.model.path}"
        )
    return path


def domain_of(task: Task, group_key: str) -> str:
    """Return the task's value in the column `group_key`, where `a.b` looks inside `a`."""
    columns = {"data_source": task.source, **task.extra}
    value: Any = columns
    for part in [group_key] if group_key in columns else group_key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if value is None:
        raise ValueError(
            f"algorithm.group_key: {task.origin} has no {group_key!r}; "
            f"its other columns are {', '.join(columns)}"
        )
    return str(value)


def _limit(config: LanguageConfig, positions: int | None) -> _Limit:
    answer, chosen = config.rollout.max_new_tokens or 0, config.data.max_prompt_length
    room = math.inf if positions is None else positions - answer
    if chosen is not None and chosen <= room:
        return _Limit(chosen, f"are longer than data.max_prompt_length={chosen}")
    return _Limit(
        room, f"and rollout.max_new_tokens={answer} don't fit the model's {positions} positions"
    )


def _fitting(
    tasks: Sequence[Task], role: str, prompter: Prompter, limit: _Limit
) -> tuple[Sequence[Task], list[str]]:
    lengths = np.fromiter(_lengths(tasks, prompter, limit.tokens), np.int64, len(tasks))
    over = np.flatnonzero(lengths > limit.tokens)
    if len(over) == 0:
        return tasks, []
    if len(over) == len(tasks):
        shortest = int(lengths.argmin())
        raise ValueError(
            f"{tasks[shortest].origin}: at {lengths[shortest]} tokens this is the shortest of "
            f"the {role} tasks, so none is left: their prompts {limit.broken}"
        )
    first = "; ".join(f"{tasks[int(i)].origin} ({lengths[i]} tokens)" for i in over[:3])
    note = (
        f"Left out {len(over):,} of {len(tasks):,} {role} tasks whose prompts {limit.broken}: "
        f"{first}{'; ...' if len(over) > 3 else ''}"
    )
    return select(tasks, np.flatnonzero(lengths <= limit.tokens)), [note]


def _lengths(tasks: Sequence[Task], prompter: Prompter, limit: float) -> Iterator[int]:
    """Yield each prompt's tokens, or an upper bound where that is within `limit`."""
    rest, known_good = iter(tasks), False
    while batch := list(islice(rest, _BATCH)):
        texts = prompter.texts(batch)
        lengths = [_most_tokens(text) for text in texts]
        # The first batch is tokenized whole, to find a tokenizer that has no vocabulary.
        if unsure := [i for i, most in enumerate(lengths) if most > limit or not known_good]:
            for i, ids in zip(unsure, prompter.tokenize([texts[i] for i in unsure]), strict=True):
                if not ids:
                    raise ValueError(f"{batch[i].origin}: the model's tokenizer gives no tokens")
                lengths[i] = len(ids)
        known_good = True
        yield from lengths


def _most_tokens(text: str) -> int:
    """A token covers at least a byte, of the text or of what the tokenizer normalizes it to."""
    expanded = unicodedata.normalize("NFKD", text)
    return max(len(text.encode()), len(expanded.encode())) + _ADDED_TOKENS
