"""An agent that is a program of its own."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from rlfuse.agents._emit import KEY_VARIABLE, URL_VARIABLE
from rlfuse.agents._resources import LLM, PromptTemplate, Resources

_ERROR_BYTES = 1000


class Command:
    """Run a program once per attempt, without a shell.

    It reads `{"task": ..., "resources": ...}` from its standard input, finds the proxy in
    `OPENAI_BASE_URL` and `OPENAI_API_KEY`, and posts `{"reward": ...}` to
    `$OPENAI_BASE_URL/reward`. `env` adds to the worker's environment variables.
    """

    def __init__(
        self,
        args: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(args, str | os.PathLike) or not args:
            raise TypeError(f'args must be a list such as ["python", "agent.py"], got {args!r}')
        self._env = dict(env or {})
        self._cwd = Path(cwd or ".").expanduser().absolute()
        if not self._cwd.is_dir():
            raise ValueError(f"cwd: {cwd} isn't a folder")
        name, *rest = [os.fspath(argument) for argument in args]
        program = shutil.which(
            self._cwd / name if os.sep in name else name, path=self._env.get("PATH")
        )
        if program is None:
            raise ValueError(f"the program {name!r} doesn't exist or can't be run")
        self._args = [os.path.abspath(program), *rest]

    def __call__(self, task: Any, resources: Resources) -> None:
        plain = {
            name: vars(value) if isinstance(value, LLM | PromptTemplate) else value
            for name, value in resources.items()
        }
        proxy = {
            "OPENAI_BASE_URL": os.environ[URL_VARIABLE],
            "OPENAI_API_KEY": os.environ[KEY_VARIABLE],
        }
        # Files, as pipes would stay open for as long as anything that the program started.
        with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile() as errors:
            json.dump({"task": task, "resources": plain}, given)
            given.seek(0)
            env = {**os.environ, **self._env, **proxy}
            code = subprocess.call(self._args, stdin=given, stderr=errors, env=env, cwd=self._cwd)
            if code:
                raise CommandFailed(f"the command {describe_exit(code)}: {_tail(errors)}")


class CommandFailed(Exception):
    """Its text says all: where rlfuse raised it is of no interest."""


def describe_exit(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _ERROR_BYTES, 0))
    return file.read().decode(errors="replace").strip()
