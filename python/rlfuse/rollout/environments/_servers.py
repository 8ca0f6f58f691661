"""A run's environment servers, as its driver sees them: their processes and their environments.

Many servers can't close an environment, or hold only a few, and none can tell whose an id is. So
the driver keeps one pool of them, and deals it out with each rollout's requests.
"""

import math
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol
from urllib.parse import urlsplit

from rlfuse import _subprocess
from rlfuse.config import OPENENV, PORT, EnvSection, EpisodeSection
from rlfuse.data import Task
from rlfuse.rollout._interaction import EpisodeError
from rlfuse.rollout._records import Group, Instance, Request, Trajectory
from rlfuse.rollout.environments._agentgym import AgentGym, http_client

_POLL_SECONDS = 0.2

_Rollout = Callable[[Sequence[Request]], list[Group]]


class _Client(Protocol):
    def create(self, url: str, held: list[Instance], wanted: int, task: Task) -> None:
        """Add to `held` until it has `wanted` environments, or all that the server holds."""

    def discard(self, instances: Sequence[Instance]) -> None: ...

    def close(self) -> None: ...


class EnvironmentServers:
    def __init__(self, config: EnvSection, limits: EpisodeSection, workers: int) -> None:
        self.urls = config.url or _free_urls(config.server_count or 1)
        self._config, self._limits, self._workers = config, limits, workers
        self._servers = [_Server(url, config, limits) for url in self.urls]
        self._client: _Client

    @contextmanager
    def running(self, folder: Path) -> Iterator[None]:
        with ExitStack() as stack:
            for number, server in enumerate(self._servers, start=1):
                name = "env_server.log" if number == 1 else f"env_server_{number}.log"
                stack.enter_context(server.running(folder / name))
            self._client = stack.enter_context(closing(self._make_client()))
            for server in self._servers:
                server.wait_until_ready()
            try:
                yield
            finally:
                for server in self._servers:
                    if not self._config.server:  # it outlives the run
                        self._client.discard(server.pool)

    def revive(self) -> list[str]:
        """Replace the servers that died or hang, and return what to tell the user."""
        return [note for server in self._servers if (note := server.revive())]

    def rollout(self, rollout: _Rollout, requests: Sequence[Request]) -> list[Group]:
        """Workers take equal, consecutive shares of the requests, and so of the environments."""
        if not requests:
            return []
        pool, problem = self._fill(requests)
        if not pool:
            failed = Trajectory(
                segments=(), text="", reward=math.nan, truncated=False, error=problem
            )
            return [Group(task=one.task, trajectories=(failed,) * one.count) for one in requests]
        count = len(requests) if len(pool) >= self._workers else min(len(pool), len(requests))
        ends = [place * len(pool) // count for place in range(count + 1)]
        shares = zip(requests, ends, ends[1:], strict=False)
        groups = rollout([replace(one, instances=tuple(pool[i:j])) for one, i, j in shares])
        self._take_back([one for group in groups for one in group.instances])
        return groups + self.rollout(rollout, requests[count:])

    def _make_client(self) -> _Client:
        if self._config.name != OPENENV:
            return AgentGym(self._config, self._limits)
        from rlfuse.rollout.environments._openenv import OpenEnvClient  # an extra

        return OpenEnvClient(self._limits)

    def _fill(self, requests: Sequence[Request]) -> tuple[list[Instance], str]:
        """Return the pool, with the servers in turn, and why it may be empty."""
        episodes = sum(request.count for request in requests)
        in_flight = min(episodes, self._workers * self._limits.concurrency)
        wanted, problem = math.ceil(in_flight / len(self._servers)), ""
        for server in self._servers:
            if server.asked < wanted:
                try:
                    self._client.create(server.url, server.pool, wanted, requests[0].task)
                    server.asked = wanted
                except EpisodeError as error:
                    problem = str(error)
        pools = [server.pool for server in self._servers]
        places = range(max(map(len, pools)))
        return [pool[place] for place in places for pool in pools if place < len(pool)], problem

    def _take_back(self, instances: Sequence[Instance]) -> None:
        for server in self._servers:
            if failed := [one for one in instances if one.url == server.url and one.failed]:
                gone = {one.id for one in failed}
                server.pool, server.asked = [one for one in server.pool if one.id not in gone], 0
                self._client.discard([one for one in failed if not one.unanswered])


class _Server:
    """Without `env.server` it is someone else's, and is only checked at the start."""

    def __init__(self, url: str, config: EnvSection, limits: EpisodeSection) -> None:
        self.url, self._limits = url, limits
        self.pool: list[Instance] = []
        self.asked = 0  # for this many environments, of which it may hold fewer
        self._folder = Path(config.server_dir or ".").expanduser().absolute()
        if not self._folder.is_dir():
            raise ValueError(f"env.server_dir: {config.server_dir} isn't a folder")
        address = urlsplit(url)
        port = str(address.port or (443 if address.scheme == "https" else 80))
        words = [word.replace(PORT, port) for word in config.server]
        with chdir(self._folder):
            self._command = _subprocess.locate_command(words, "env.server") if words else []
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes]

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        self.pool, self.asked = [], 0
        answers = self._answers(self._limits.timeout)
        if not self._command:
            if not answers:
                raise ValueError(f"env.url: no server answers at {self.url}")
            yield
            return
        if answers:
            raise ValueError(f"env.server: a server already answers at {self.url}")
        with log.open("a+b") as self._log:
            try:
                self._start()
                yield
            finally:
                self._stop()

    def wait_until_ready(self) -> None:
        if self._process is None:
            return
        timeout = self._limits.start_timeout
        deadline = time.monotonic() + timeout
        problem = f"didn't answer at {self.url} within episode.start_timeout={timeout:g} s"
        while (left := deadline - time.monotonic()) > 0:
            if self._answers(left):
                return
            if (status := self._process.poll()) is not None:
                problem = f"ended with status {status}"
                break
            time.sleep(_POLL_SECONDS)
        raise ValueError(_subprocess.with_output(f"env.server {problem}", self._log))

    def revive(self) -> str | None:
        if self._process is None:
            return None
        status = self._process.poll()
        if status is None and self._answers(self._limits.timeout):
            return None
        self._stop()
        self.pool, self.asked = [], 0
        self._start()
        self.wait_until_ready()
        fate = "stopped answering" if status is None else f"ended with status {status}"
        log = Path(self._log.name).name
        return f"the environment server {fate} and was started again; see {log}"

    def _start(self) -> None:
        self._process = _subprocess.start(
            self._command,
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def _stop(self) -> None:
        if self._process is not None:
            _subprocess.stop(self._process)
            self._process = None

    def _answers(self, timeout: float) -> bool:
        """The servers have no common route for this, so a 404 will do."""
        import httpx

        try:
            with http_client(timeout) as client, client.stream("GET", self.url) as response:
                return not response.is_server_error
        except httpx.HTTPError:
            return False


def _free_urls(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"http://127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
