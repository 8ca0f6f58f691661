"""Run an algorithm and an agent together."""

import inspect
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rlfuse.agents._agent import check_agent
from rlfuse.agents._algorithm import Algorithm, Dataset, algo, block_on
from rlfuse.agents._baseline import Baseline
from rlfuse.agents._checks import whole
from rlfuse.agents._proxy import Proxy
from rlfuse.agents._records import RolloutConfig
from rlfuse.agents._resources import Resources
from rlfuse.agents._schema import resources_body
from rlfuse.agents._store import Store


class Trainer:
    """Runs the algorithm in this process, and the agent on `n_workers` Ray workers.

    Each worker runs up to `concurrency` rollouts at once, each in a process of its own. Without a
    `store` (or its path), a temporary one lasts until `fit` returns. `rollout_config` is for the
    rollouts that are queued without one.
    """

    def __init__(
        self,
        *,
        algorithm: Algorithm | None = None,
        n_workers: int = 1,
        concurrency: int = 1,
        initial_resources: Resources | None = None,
        rollout_config: RolloutConfig | None = None,
        store: Store | str | os.PathLike[str] | None = None,
        proxy: Proxy | None = None,
        adapter: Any = None,
    ) -> None:
        algorithm = algo(algorithm) if inspect.isfunction(algorithm) else algorithm or Baseline()
        for name, value, kind in [
            ("algorithm", algorithm, Algorithm),
            ("rollout_config", rollout_config, RolloutConfig),
            ("proxy", proxy, Proxy),
        ]:
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{name} must be an instance of {kind.__name__}, got {value!r:.80}")
        resources_body(initial_resources or {})
        self.algorithm = algorithm
        self._n_workers = whole("n_workers", n_workers)
        self._concurrency = whole("concurrency", concurrency)
        self._resources = dict(initial_resources or {})
        self._rollout_config = rollout_config or RolloutConfig()
        self._store = store
        self._proxy = proxy or Proxy()
        self._adapter = adapter

    def fit(
        self,
        agent: Any,
        train_dataset: Iterable[Any] | None = None,
        val_dataset: Iterable[Any] | None = None,
    ) -> Any:
        """Return what the algorithm returns. Agents that are still running then are stopped."""
        check_agent(agent)
        datasets = _dataset("train_dataset", train_dataset), _dataset("val_dataset", val_dataset)
        algorithm = self.algorithm
        resources = {k: v for k, v in self._resources.items() if k not in algorithm._replaces}
        algorithm.initial_resources, algorithm.proxy = resources, self._proxy
        algorithm.adapter = self._adapter or type(algorithm)._default_adapter()
        algorithm._prepare(*datasets)
        pickled = _pickle(agent)
        with self._open_store() as store:
            algorithm.store = store
            if resources:
                block_on(store.add_resources(resources))
            with self._services(pickled, store, resources):
                result = algorithm.run(*datasets)
                return block_on(result) if inspect.isawaitable(result) else result

    @contextmanager
    def _open_store(self) -> Iterator[Store]:
        with ExitStack() as stack:
            if isinstance(store := self._store, Store):
                stack.callback(setattr, store, "_default_config", store._default_config)
            elif store is not None:
                store = stack.enter_context(Store(store))
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlfuse-store-"))
                store = stack.enter_context(Store(Path(folder, "store.db")))
                store._temporary = True
            store._default_config = self._rollout_config
            yield store

    @contextmanager
    def _services(self, agent: bytes, store: Store, resources: Resources) -> Iterator[None]:
        """They have a thread of their own, so an algorithm may block."""
        from anyio.from_thread import start_blocking_portal

        from rlfuse.agents._dispatcher import Dispatcher
        from rlfuse.agents._ray_workers import ray_workers

        with (
            ray_workers(this_node=self._proxy._loopback) as launch,
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(self._proxy._serving(store, resources)),
        ):
            dispatcher = Dispatcher(
                store=store,
                proxy=self._proxy,
                agent=agent,
                launch=launch,
                n_workers=self._n_workers,
                concurrency=self._concurrency,
            )
            with portal.wrap_async_context_manager(dispatcher.running()):
                yield


def _dataset(name: str, tasks: Any) -> Dataset | None:
    if tasks is None:
        return None
    if hasattr(tasks, "iloc"):  # a pandas table is indexed by column
        tasks = tasks.to_dict("records")
    if hasattr(tasks, "__len__") and hasattr(tasks, "__getitem__"):
        if not isinstance(tasks, str | bytes | Mapping):
            return tasks
    elif isinstance(tasks, Iterable):
        return list(tasks)
    raise TypeError(f"{name} must be a list of tasks, got {type(tasks).__name__} {tasks!r:.80}")


def _pickle(agent: Any) -> bytes:
    from ray import cloudpickle

    try:
        return bytes(cloudpickle.dumps(agent))
    except Exception as error:  # any object's `__reduce__` may raise
        advice = "make clients, locks and open files inside it, or in a class's __init__"
        raise TypeError(f"the agent can't be sent to its workers ({error}); {advice}") from None
