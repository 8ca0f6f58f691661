"""The Ray trainer. `fit` is `rlfuse train`."""

from importlib.util import find_spec

_NEEDED = ("omegaconf", "ray", "rich", "transformers")
if _missing := [name for name in _NEEDED if find_spec(name) is None]:
    raise ImportError(f"training needs {', '.join(_missing)}: install rlfuse[train]")

from rlfuse.train._cluster import ray_cluster
from rlfuse.train._dry_run import describe
from rlfuse.train._eval import run_eval
from rlfuse.train._fit import fit
from rlfuse.train._kinds import build_job
from rlfuse.train._language._job import language_job
from rlfuse.train._layout import WEIGHTLESS, Layout
from rlfuse.train._records import Attempt, Job, State, Summary, Update
from rlfuse.train._reports._plot import plot_runs
from rlfuse.train._run import (
    Result,
    run_job,
)
from rlfuse.train._run_folder import check_usable, run_config
from rlfuse.train._state_file import read_state, write_state

__all__ = ["Result", "fit"]
