"""Tell the kinds of run apart. Control is imported only for its own runs, as it is an extra."""

from collections.abc import Mapping
from typing import Any

from rlfuse.train._language._config import Config
from rlfuse.train._records import Job


def schema_for(settings: Mapping[str, Any]) -> type:
    """Return the dataclass of sections that these settings, by dotted key, belong to."""
    if settings.get("env.id") is None and settings.get("algorithm.name") not in ("sac", "td3"):
        return Config
    from rlfuse.control._config import ControlConfig

    return ControlConfig


def build_job(config: Any, **objects: Any) -> Job[Any, Any]:
    """`objects` are the keyword arguments of `fit`."""
    if isinstance(config, Config):
        from rlfuse.train._language._scored import scored_job

        return scored_job(config, **objects)
    from rlfuse.control._job import control_job

    return control_job(config, **objects)
