"""Tasks in: files, rows and built-in generators, all read as `Task` records."""

from rlfuse.data._columns import GSM8K, ground_truth, is_calc_x
from rlfuse.data._preview import preview
from rlfuse.data._sources import Source, read_tasks
from rlfuse.data._splits import hold_out, load_splits
from rlfuse.data._store import select
from rlfuse.data._task import Task
from rlfuse.data._template import prompt_messages

__all__ = ["Task", "read_tasks"]
