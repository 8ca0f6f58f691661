"""What an agent is given beside its task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlfuse.agents._checks import choice

MAIN_LLM = "main_llm"

Resources = Mapping[str, Any]
"""By name: `LLM`s, `PromptTemplate`s and plain JSON values."""


@dataclass(frozen=True, kw_only=True)
class LLM:
    """A model behind an OpenAI-compatible `endpoint`, or without one a model that rlfuse loads.

    An agent gets a copy whose `endpoint` and `api_key` are those of its attempt at the proxy.
    """

    model: str
    endpoint: str | None = None
    api_key: str | None = field(default=None, repr=False)
    sampling_parameters: Mapping[str, Any] = field(default_factory=dict)  # defaults of each call

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise ValueError(f"model must be a model's name or folder, got {self.model!r}")
        if self.endpoint is not None and not self.endpoint.startswith(("http://", "https://")):
            raise ValueError(f"endpoint must begin with http:// or https://, got {self.endpoint!r}")


@dataclass(frozen=True, kw_only=True)
class PromptTemplate:
    """Text with fields: `{name}` for the engine "f-string", `{{ name }}` for "jinja"."""

    template: str
    engine: str = "f-string"

    def __post_init__(self) -> None:
        if not isinstance(self.template, str):
            raise TypeError(f"template must be text, got {type(self.template).__name__}")
        choice("engine", self.engine, ("f-string", "jinja"))

    def format(self, /, **values: Any) -> str:
        if self.engine == "f-string":
            return self.template.format(**values)
        from jinja2 import StrictUndefined
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        return jinja.from_string(self.template).render(values)


def llms_in(resources: Resources) -> dict[str, LLM]:
    return {name: value for name, value in resources.items() if isinstance(value, LLM)}


def main_llm_name(resources: Resources) -> str | None:
    """The model whose calls train: the one named `main_llm`, or the only one."""
    llms = llms_in(resources)
    if len(llms) == 1:
        return next(iter(llms))
    return MAIN_LLM if MAIN_LLM in llms else None
