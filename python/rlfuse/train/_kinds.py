"""Tell the kinds of run apart. Control is imported only for its own runs, as it is an extra."""

from typing import Any

from rlfuse.config import LanguageConfig
from rlfuse.train._records import Job


def build_job(config: Any, **objects: Any) -> Job[Any, Any]:
    """`objects` are the keyword arguments of `fit`."""
    if isinstance(config, LanguageConfig):
        from rlfuse.train._language._scored import scored_job

        return scored_job(config, **objects)
    from rlfuse.control import control_job

    return control_job(config, **objects)
