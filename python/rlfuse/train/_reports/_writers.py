"""The reporters that the `log` keys ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rlfuse.config import Settings
from rlfuse.train._records import Reporter
from rlfuse.train._reports._samples import SampleWriter
from rlfuse.train._reports._trackers import TensorBoardWriter, WandbWriter


@contextmanager
def open_writers(config: Settings, folder: Path) -> Iterator[list[Reporter]]:
    writers: list[Reporter] = [SampleWriter(folder / "samples", config.log.samples)]
    with ExitStack() as stack:
        if config.log.tensorboard:
            writers.append(stack.enter_context(closing(TensorBoardWriter(folder / "tensorboard"))))
        if config.log.wandb:
            wandb = WandbWriter(config, folder)
            stack.push(lambda kind, *_: wandb.close(failed=kind is not None))
            writers.append(wandb)
        yield writers
