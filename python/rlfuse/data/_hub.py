"""Hub names and data set folders, through `datasets`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlfuse.data._text import Row

TRAIN_SPLITS = ("train",)
VAL_SPLITS = ("validation", "val", "dev", "test")

_PREFIX = "hf:"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*")  # not the ".1" of "owner/maths-v0.1"


@dataclass(frozen=True)
class Subset:
    config: str | None
    split: str | None
    usual_splits: tuple[str, ...]  # tried in order when `split` is None
    split_key: str  # for messages


def dataset_name(source: str | os.PathLike[str]) -> str | None:
    """Return the hub name or folder that `source` is, or None for what may be a file's name."""
    path = Path(source).expanduser()
    if os.path.exists(path):
        return str(path) if path.is_dir() else None
    if not isinstance(source, str):
        return None
    if source.startswith(_PREFIX):
        return source.removeprefix(_PREFIX).removeprefix("//datasets/")
    local = _FILE_SUFFIX.fullmatch(path.suffix) or os.path.isdir(path.parent)
    return source if _HUB_NAME.fullmatch(source) and not local else None


def dataset_rows(name: str, subset: Subset) -> Iterator[Row]:
    splits = _load(name, subset.config)
    split = _choose(name, list(splits), subset)
    for number, row in enumerate(splits[split], start=1):
        yield f"{name}, split {split}, row {number}", row


def _load(name: str, config: str | None) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError(f"reading {name} needs datasets: install rlfuse[train]") from error
    saved = any(Path(name, file).is_file() for file in ("dataset_dict.json", "state.json"))
    if saved and config is not None:
        raise ValueError(f"{name} was written by save_to_disk, so it has no config {config!r}")
    try:
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config)
    except Exception as error:  # the hub, its HTTP client and each format have their own
        what = "a data set's folder" if os.path.isdir(name) else "a file, or a hub data set"
        cause = " ".join(str(error.__cause__ or error).split())
        hint = ". Choose one with data.hub_config" if "config" in cause.lower() else ""
        raise ValueError(f"{name} can't be read as {what}: {cause:.500}{hint}") from error
    return loaded if isinstance(loaded, dict) else {"train": loaded}


def _choose(name: str, splits: list[str], subset: Subset) -> str:
    wanted = subset.usual_splits if subset.split is None else (subset.split,)
    for split in wanted:
        if split in splits:
            return split
    # A hub data set's lone "train" split, taken as validation, would pass for held-out tasks.
    if subset.split is None and len(splits) == 1 and os.path.isdir(name):
        return splits[0]
    raise ValueError(
        f"{name} has no split {' or '.join(wanted)}; set {subset.split_key} to one of {splits}"
    )
