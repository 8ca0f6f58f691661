"""An AgentGym server that the run starts, checks and stops."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx

from rlfuse.config import PORT, EnvSection, EpisodeSection
from rlfuse.rollout import _commands
from rlfuse.rollout.environments._agentgym import make_client

LOG_NAME = "env_server.log"

_POLL_SECONDS = 0.2


class Server:
    """Without `env.server` it is someone else's, and is only checked at the start."""

    def __init__(self, config: EnvSection, limits: EpisodeSection) -> None:
        self.url = config.url or f"http://127.0.0.1:{_free_port()}"
        address = httpx.URL(self.url)
        port = str(address.port or (443 if address.scheme == "https" else 80))
        words = [word.replace(PORT, port) for word in config.server]
        self._command = _commands.locate_command(words, "env.server") if words else None
        self._limits = limits
        self._client = make_client(self.url, limits.timeout)
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes]

    @contextmanager
    def running(self, folder: Path) -> Iterator[None]:
        if self._command is None:
            if not self._answers(self._limits.timeout):
                raise ValueError(f"env.url: no server answers at {self.url}")
            yield
            return
        if self._answers(self._limits.timeout):
            raise ValueError(f"env.server: a server already answers at {self.url}")
        with (folder / LOG_NAME).open("a+b") as self._log:
            try:
                self._start()
                yield
            finally:
                self._stop()

    def revive(self) -> str | None:
        """Replace a server that died or hangs, and return what to tell the user.

        Call it between rollouts only: a new server would mistake older episodes' ids for its own.
        """
        if self._process is None:
            return None
        status = self._process.poll()
        if status is None and self._answers(self._limits.timeout):
            return None
        self._stop()
        self._start()
        fate = "stopped answering" if status is None else f"ended with status {status}"
        return f"the environment server {fate} and was started again; see {LOG_NAME}"

    def _start(self) -> None:
        assert self._command is not None
        self._process = _commands.start(
            self._command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=subprocess.STDOUT
        )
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
        raise ValueError(f"env.server {problem}{_commands.last_words(self._log)}")

    def _stop(self) -> None:
        if self._process is not None:
            _commands.stop(self._process)
            self._process = None

    def _answers(self, timeout: float) -> bool:
        """The servers have no common route for this, so a 404 will do."""
        try:
            with self._client.stream("GET", self.url, timeout=timeout) as response:
                return not response.is_server_error
        except httpx.HTTPError:
            return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
