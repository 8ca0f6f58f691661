"""The Ray trainer. `fit` is `rlfuse train`."""

from importlib.util import find_spec

_NEEDED = ("omegaconf", "ray", "rich", "transformers")
if _missing := [name for name in _NEEDED if find_spec(name) is None]:
    raise ImportError(f"training needs {', '.join(_missing)}: install rlfuse[train]")

from rlfuse.train._fit import fit  # noqa: E402
from rlfuse.train._run import Result  # noqa: E402

__all__ = ["Result", "fit"]
