"""Tasks in: files, rows and built-in generators, all read as `Task` records."""

from rlfuse.data._sources import read_tasks
from rlfuse.data._task import Task

__all__ = ["Task", "read_tasks"]
