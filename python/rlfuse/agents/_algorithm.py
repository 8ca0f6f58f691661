"""What decides which rollouts run, and what to make of them."""

import abc
import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from rlfuse.agents._adapters import TrajectoryAdapter
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._resources import Resources
from rlfuse.agents._store import Store

Dataset = Sequence[Any]

_Result = TypeVar("_Result")


class Algorithm(abc.ABC):
    """Subclass it and write `run`, sync or async. `Trainer.fit` sets the attributes first."""

    store: Store
    proxy: Proxy
    adapter: Any
    initial_resources: Resources

    _default_adapter: Callable[[], Any] = TrajectoryAdapter
    _replaces: tuple[str, ...] = ()  # resources that it supplies itself

    @abc.abstractmethod
    def run(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> Any:
        """Queue rollouts in `self.store` and read their results. `fit` returns what this does."""

    def _prepare(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> None:  # noqa: B027
        """Raise on bad input, before any process is started."""


class _FunctionAlgorithm(Algorithm):
    _ON_OFFER = ("store", "train_dataset", "val_dataset", "proxy", "adapter", "initial_resources")

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self._function = function
        self._wanted: list[str] = []
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._wanted = list(self._ON_OFFER)
            elif name in self._ON_OFFER and parameter.kind is not parameter.POSITIONAL_ONLY:
                self._wanted.append(name)
            elif parameter.default is parameter.empty:
                offer = ", ".join(self._ON_OFFER)
                raise TypeError(
                    f"an algorithm can't be given {name!r}; by name it can have {offer}"
                )

    def run(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> Any:
        offer = {**vars(self), "train_dataset": train_dataset, "val_dataset": val_dataset}
        return self._function(**{name: offer[name] for name in self._wanted})


def algo(function: Callable[..., Any]) -> Algorithm:
    """Make an algorithm of a function, sync or async.

    It gets those of `store`, `train_dataset`, `val_dataset`, `proxy`, `adapter` and
    `initial_resources` that its signature names.
    """
    return _FunctionAlgorithm(function)


def required(name: str, dataset: Dataset | None, algorithm: Algorithm) -> Dataset:
    if dataset is None or not len(dataset):
        raise ValueError(f"{type(algorithm).__name__} needs a {name} with at least one task")
    return dataset


def block_on(awaitable: Awaitable[_Result]) -> _Result:
    """`asyncio.run`, also where this thread's loop is running, as in a notebook."""

    async def main() -> _Result:
        return await awaitable

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        from anyio.from_thread import start_blocking_portal

        with start_blocking_portal() as portal:
            return portal.call(main)
    return asyncio.run(main())
