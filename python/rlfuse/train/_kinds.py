"""Tell the kinds of run apart."""

from collections.abc import Mapping
from typing import Any

from rlfuse.train._language._config import Config
from rlfuse.train._records import Job


def schema_for(settings: Mapping[str, Any]) -> type:
    """Return the dataclass of sections that these settings, by dotted key, belong to."""
    return Config


def build_job(config: Any, **objects: Any) -> Job[Any, Any]:
    """`objects` are the keyword arguments of `fit`."""
    from rlfuse.train._language._scored import scored_job

    return scored_job(config, **objects)
