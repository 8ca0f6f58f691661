"""Ask one model what is wrong with a prompt, and another to mend it."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlfuse.agents._adapters import Conversations
from rlfuse.agents._resources import PromptTemplate

MAX_PROMPT_CHARS = 50_000
_MAX_BRACES = 1000  # the search for tags is quadratic in unclosed ones
_TRIAL_CHARS = 3000  # of each rollout, so that a batch fits a small model's context

_CRITIC = """\
An agent was run on a few tasks with the prompt template below. A higher reward is better.

<template>
{template}
</template>

{trials}

Compare the runs that scored well with those that did not. In a few sentences, say what in the \
template's wording led to the low rewards, and what one change would raise them on new tasks. \
Do not solve the tasks, and do not write a new template."""

_EDITOR = """\
Here is a prompt template, and a review of how it performed.

<template>
{template}
</template>

<review>
{critique}
</review>

Write a better template that acts on the review and still suits any task of this kind.{keep} \
Reply with the new template alone."""

_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}|\{[{%#]", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Trial:
    task: Any
    score: float
    failed: bool
    result: Conversations


def critique_request(prompt: PromptTemplate, trials: Sequence[Trial]) -> str:
    shown = "\n\n".join(_show(trial) for trial in trials)
    return _CRITIC.format(template=prompt.template, trials=shown)


def edit_request(prompt: PromptTemplate, critique: str) -> str:
    fields = ", ".join(fields_of(prompt))
    keep = (
        f" Keep these placeholders exactly as they are, and add no others: {fields}."
        if fields
        else ""
    )
    return _EDITOR.format(template=prompt.template, critique=critique, keep=keep)


def fields_of(prompt: PromptTemplate) -> list[str]:
    """Return its placeholders as they are written, each once."""
    if prompt.engine == "jinja":
        return list(dict.fromkeys(_JINJA_TAG.findall(prompt.template)))
    found = [
        "{" + name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "") + "}"
        for _, name, spec, conversion in string.Formatter().parse(prompt.template)
        if name is not None
    ]
    return list(dict.fromkeys(found))


def revised(prompt: PromptTemplate, answer: str) -> PromptTemplate:
    """Read a model's answer as a template with the same placeholders, or raise `ValueError`.

    The model can add no placeholder, so nothing that it writes is ever evaluated.
    """
    if len(answer) > MAX_PROMPT_CHARS:
        raise ValueError(f"the rewrite is longer than {MAX_PROMPT_CHARS} characters")
    if not (text := _unwrapped(answer)):
        raise ValueError("the rewrite is empty")
    mend = _checked_jinja if prompt.engine == "jinja" else _mended_f_string
    return replace(prompt, template=mend(text, fields_of(prompt)))


def _unwrapped(answer: str) -> str:
    text = answer.rpartition("</think>")[2].strip()
    if "<template>" in text:
        return text.partition("<template>")[2].partition("</template>")[0].strip()
    if text.startswith("```") and text.endswith("```") and text.count("```") == 2:
        return text[:-3].partition("\n")[2].strip()
    return text


def _mended_f_string(text: str, fields: Sequence[str]) -> str:
    """Other braces become plain text, and a placeholder that was dropped goes at the end."""
    kept: set[str] = set()

    def mend(match: re.Match[str]) -> str:
        kept.add(found := match[0])
        return found * 2 if found in ("{", "}") else found

    pattern = "|".join(map(re.escape, [*fields, "{{", "}}", "{", "}"]))
    mended = re.sub(pattern, mend, text)
    return "\n".join([mended, *(field for field in fields if field not in kept)])


def _checked_jinja(text: str, fields: Sequence[str]) -> str:
    from jinja2 import Environment, TemplateSyntaxError

    if text.count("{") > _MAX_BRACES:
        raise ValueError(f"the rewrite has more than {_MAX_BRACES} braces")
    tags = _JINJA_TAG.findall(text)
    if changed := {"".join(tag.split()) for tag in tags} ^ {"".join(f.split()) for f in fields}:
        raise ValueError(f"the rewrite adds or drops {', '.join(sorted(changed))[:200]}")
    try:
        Environment().parse(text)
    except (TemplateSyntaxError, RecursionError) as error:
        raise ValueError(f"the rewrite isn't a Jinja template: {error}") from None
    return text


def _show(trial: Trial) -> str:
    lines = [f"task: {json.dumps(trial.task, ensure_ascii=False)}"]
    lines += [_line(message) for talk in trial.result.messages for message in talk]
    if trial.result.error:
        lines.append(f"problem: {trial.result.error}")
    body = "\n".join(lines).encode(errors="backslashreplace").decode()
    if len(body) > _TRIAL_CHARS:
        body = f"{body[: _TRIAL_CHARS // 2]}\n[...]\n{body[-_TRIAL_CHARS // 2 :]}"
    return f'<run reward="{trial.score:g}">\n{body}\n</run>'


def _line(message: Mapping[str, Any]) -> str:
    calls = [json.dumps(call.get("function")) for call in message.get("tool_calls") or ()]
    return f"{message['role']}: {' '.join([str(message.get('content') or ''), *calls]).strip()}"
