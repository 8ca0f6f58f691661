"""The one file format for training state: versioned, atomic, and free of arbitrary objects."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rlfuse.train._records import State

FORMAT_VERSION = 1
PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a place to write a file that then becomes `path`, whole or not at all."""
    # The name is new each time, as a killed run's writer may still be at work.
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Have a file, or a folder's list of files, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_state(path: str | os.PathLike[str], state: State) -> None:
    with replacing(Path(path)) as partial:
        dump_state(partial, state)


def dump_state(path: Path, state: State) -> None:
    """Write in place, for a caller that is `replacing` a file."""
    with path.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, "state": state}, file)
        except RuntimeError as error:  # torch trips over a failed write as it closes the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        os.fsync(file.fileno())


def read_state(path: str | os.PathLike[str]) -> State:
    """Tensors are mapped from the file, so only those that are used get read."""
    if not Path(path).is_file():
        raise ValueError(f"{path} isn't a file")
    try:
        content = torch.load(Path(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds objects other than tensors and plain values") from None
    except (RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't an rlfuse checkpoint") from error
    if not isinstance(content, dict) or content.keys() != {"format_version", "state"}:
        raise ValueError(f"{path} isn't an rlfuse checkpoint")
    check_version(path, content["format_version"], FORMAT_VERSION)
    state: State = content["state"]
    return state


def check_version(path: str | os.PathLike[str], found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"{path} has format version {found}, but this rlfuse reads {known}: upgrade rlfuse"
        )
