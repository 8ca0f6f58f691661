"""The reporters that the `log` keys ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlfuse.train._loop_config import Settings
from rlfuse.train._records import Reporter


@contextmanager
def open_writers(config: Settings, folder: Path) -> Iterator[list[Reporter]]:
    yield []
