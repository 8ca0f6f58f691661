"""Run a user's code in a process that can be timed out and killed, and that ends with its parent.

A thread that hangs can't be stopped, and one that crashes takes its process with it. So:

- A program is started with `start` and ended with `stop`.
- Python code lives in a `Child`, as an object whose methods the parent calls.

Either leads a process group, and whatever it starts ends with it. This file is also the program of
those processes. It is run by its path, as importing the package would import torch, so at its top
it imports only the standard library.
"""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import importlib.util
import math
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import psutil

REPEATABLE = {"PYTHONHASHSEED": "0"}  # or a process's sets would change order with each start

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2.0
_STOP_SECONDS = 5.0
_FOREVER = 1e8  # a socket takes no infinite time limit


def locate_command(words: Sequence[str], key: str) -> list[str]:
    """Return the command with absolute paths, as a worker on a cluster has a folder of its own.

    It looks beside this Python first, so that its virtual environment needn't be activated.
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    program = shutil.which(os.path.expanduser(words[0]), path=path)
    if program is None:
        hint = "; give each argument as an item of its own" if " " in words[0] else ""
        raise ValueError(f"{key}: there is no program {words[0]!r}{hint}")
    return [os.path.abspath(program)] + [
        os.path.abspath(word) if os.path.splitext(word)[1] and os.path.isfile(word) else word
        for word in words[1:]
    ]


def guarded(words: Sequence[str]) -> list[str]:
    """For a library that starts a located command itself, in a new session: what to start."""
    return [sys.executable, "-P", __file__, "command", str(os.getpid()), *words]


def start(words: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a located command. `options` are `Popen`'s, but `env` adds to this process's."""
    options["env"] = {**REPEATABLE, **os.environ, **options.get("env", {})}
    return subprocess.Popen(guarded(words), start_new_session=True, **options)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask a command to end, then kill it and all that it started."""
    if process.poll() is None:  # or its guard has done the rest
        known = _descendants(root := _process(process.pid))
        process.terminate()
        _wait(lambda: process.poll() is not None, _STOP_SECONDS)
        _kill_tree(root, known)
        _wait(lambda: process.poll() is not None, _STOP_SECONDS)


def output_tail(log: IO[bytes], size: int = 600) -> str:
    """The end of a process's output, on one line."""
    length = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), size, max(length - size, 0))
    return " ".join(tail.decode(errors="replace").split())


def with_output(message: str, log: IO[bytes]) -> str:
    return f"{message}; its output ends: {tail}" if (tail := output_tail(log)) else message


def describe_exit(status: int | None) -> str:
    """Complete "the process ..."."""
    if status is None:
        return "ended"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


class ChildRaised(Exception):
    """The code raised, and the child lives on. The text is one line, with the error's place."""


class ChildEnded(Exception):
    """The child exited, crashed or was killed. The text completes "the process ..."."""

    def __init__(self, status: int | None) -> None:
        super().__init__(describe_exit(status))
        self.status = status  # as `Popen.returncode`; a clone's isn't known


class Child:
    """A Python process that holds one object. Get one from `spawn`, `fork` or `clone`.

    Arguments go by cloudpickle and results return by pickle. A request raises `ChildRaised`,
    `ChildEnded` or `TimeoutError`; after the last two the child has been stopped. Requests and
    `stop` are for one thread at a time, while any thread may call `hang_up` and `kill`.
    """

    def __init__(
        self, pid: int, channel: socket.socket, poll: Callable[[], int | None] | None
    ) -> None:
        self.pid = pid
        self._process, self._poll = _process(pid), poll
        self._socket, self._connection = channel, Connection(os.dup(channel.fileno()))
        self._lifeline: IO[bytes] | None = None
        self._stopped = False

    @classmethod
    def spawn(cls, env: Mapping[str, str] | None = None) -> Child:
        """Start a new Python with this one's import paths, for `load` to fill. It doesn't wait.

        `multiprocessing`'s spawn would import torch, and run the user's script again.
        """
        ours, theirs = _socket_pair()
        watched, held = os.pipe()
        lifeline = os.fdopen(held, "wb")
        with theirs, os.fdopen(watched, "rb"):
            passed = (theirs.fileno(), watched)
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", __file__, "child", *map(str, (os.getpid(), *passed))],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
                env={**REPEATABLE, **os.environ, **(env or {})},
            )
        child = cls(process.pid, ours, process.poll)
        child._lifeline = lifeline
        with suppress(OSError):  # the first request reports it
            child._connection.send(list(sys.path))
        return child

    @classmethod
    def fork(cls, held: Any) -> Child:
        """Fork this process, so that what `held` imported costs no more time or memory.

        That is safe only where no other thread holds a lock that `held` needs.
        """
        ours, theirs = _socket_pair()
        with theirs:
            process = _fork(_run_fork, held, theirs.fileno())
        return cls(process.pid, ours, lambda: process.exitcode)

    def clone(self, *, timeout: float) -> Child:
        """Have the child fork, with a copy of its object. The copy also ends with the child."""
        ours, theirs = _socket_pair()
        with theirs:
            return Child(self._ask(("clone",), timeout, theirs), ours, None)

    def load(self, make: Callable[..., Any], *arguments: Any, timeout: float) -> None:
        """Have the child hold `make(*arguments)`."""
        self._ask(("load", make, *arguments), timeout)

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        """Return the result of a method of the child's object."""
        return self._ask(("call", method, *arguments), timeout)

    async def call_async(self, method: str, *arguments: Any) -> Any:
        """As `call`, on an event loop. Cancelling it, as a timeout does, stops the child."""
        import asyncio  # slow to import, and a child has no use for it

        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with self._request(("call", method, *arguments), math.inf):
            loop.add_reader(descriptor := self._connection.fileno(), readable.set)
            try:
                while not self._has_replied(0):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS):
                            await readable.wait()
            finally:
                loop.remove_reader(descriptor)
            reply = self._connection.recv_bytes()
        return _result(reply)

    @property
    def alive(self) -> bool:
        return not self._stopped and not self._has_ended()

    def hang_up(self) -> None:
        """End any wait for a reply. An idle child then exits in its own time."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        """Kill it and all that it started. A waiting request raises; `stop` is still due."""
        _kill_tree(self._process)

    def stop(self, patience: float = _GRACE_SECONDS) -> None:
        """Give it `patience` seconds to close its files and exit, then kill all that is left."""
        if self._stopped:
            return
        self._stopped = True
        known = []
        if patience:
            known = _descendants(self._process)
            self.hang_up()
            _wait(self._has_ended, patience)
        _kill_tree(self._process, known)
        _wait(self._has_ended, _STOP_SECONDS)
        self._connection.close()
        self._socket.close()
        if self._lifeline is not None:
            self._lifeline.close()

    def _ask(self, request: Any, timeout: float, attached: socket.socket | None = None) -> Any:
        deadline = time.monotonic() + timeout
        with self._request(request, timeout):
            if attached is not None:
                send_handle(self._connection, attached.fileno(), self.pid)
            while not self._has_replied(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)):
                if time.monotonic() >= deadline:
                    raise TimeoutError
            reply = self._connection.recv_bytes()
        return _result(reply)

    @contextmanager
    def _request(self, request: Any, timeout: float) -> Iterator[None]:
        """Send it. If the block fails, a late reply could answer the next one: stop the child."""
        import cloudpickle

        message = cloudpickle.dumps(request)
        try:
            # A long message blocks midway if the child has frozen.
            limit = struct.pack("ll", math.ceil(min(timeout, _FOREVER)), 0)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, limit)
            self._connection.send_bytes(message)
            yield
        except (TimeoutError, BlockingIOError):
            self.stop(patience=0)
            raise TimeoutError(f"timed out after {timeout:g} s") from None
        except (EOFError, OSError):
            self.stop()
            raise ChildEnded(self._poll() if self._poll else None) from None
        except BaseException:
            self.stop(patience=0)
            raise

    def _has_replied(self, seconds: float) -> bool:
        if self._connection.poll(seconds):
            return True
        if self._has_ended() and not self._connection.poll():  # its forks hold the channel open
            raise EOFError
        return False

    def _has_ended(self) -> bool:
        return self._poll() is not None if self._poll else not _is_running(self._process)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


def _result(reply: bytes) -> Any:
    result, error = pickle.loads(reply)
    if error is not None:
        raise ChildRaised(error)
    return result


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)


def _process(pid: int) -> psutil.Process:
    import psutil  # of the train extra, which the built-in rewards don't need

    return psutil.Process(pid)


def _is_running(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _descendants(root: psutil.Process) -> list[psutil.Process]:
    import psutil

    with suppress(psutil.Error):
        return list(root.children(recursive=True))
    return []


def _kill_tree(root: psutil.Process, known: Sequence[psutil.Process] = ()) -> None:
    """Descendants may have left its group, as MCP servers do; orphans are only in its group.

    `known` are its descendants of a moment ago: those who are both are found in no other way.
    """
    import psutil

    for process in [*known, *_descendants(root), root]:
        if process.pid == os.getpid() != root.pid:
            continue  # a guard, which ends with the group
        if process.is_running() or not psutil.pid_exists(process.pid):  # or another has its id
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(psutil.Error):
                process.kill()  # it may lead no group


# The rest runs in the started process.


class _ChildServer:
    """Answers the parent's requests until it hangs up."""

    def __init__(self, connection: Connection, held: Any = None) -> None:
        os.set_inheritable(connection.fileno(), False)
        self._connection, self._held = connection, held

    def serve(self, parent: int) -> None:
        from rlfuse._user_code import describe_error

        threading.Thread(target=_follow, args=(parent,), daemon=True).start()
        with suppress(EOFError, OSError):
            while True:
                request = self._connection.recv_bytes()
                try:
                    kind, *arguments = pickle.loads(request)
                    reply = pickle.dumps((getattr(self, kind)(*arguments), None))
                except Exception as error:
                    reply = pickle.dumps((None, describe_error(error)))
                for stream in (sys.stdout, sys.stderr):  # it may be killed next
                    with suppress(OSError, ValueError):
                        stream.flush()
                self._connection.send_bytes(reply)

    def load(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._held = make(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._held, method)(*arguments)

    def clone(self) -> int:
        descriptor = recv_handle(self._connection)
        try:
            return int(_fork(self._run_clone, descriptor).pid)
        finally:
            os.close(descriptor)

    def _run_clone(self, parent: int, descriptor: int) -> None:
        """It stays in its parent's group, which the lifeline kills."""
        self._connection.close()
        _serve_forked(parent, self._held, descriptor)


def _fork(target: Callable[..., None], *arguments: Any) -> Any:
    """`multiprocessing` repairs its own queues in the fork, and reaps the forks that have ended."""
    context = multiprocessing.get_context("fork")
    process = context.Process(target=target, args=(os.getpid(), *arguments))
    process.start()
    return process


def _run_fork(parent: int, held: Any, descriptor: int) -> None:
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE):
        signal.signal(number, signal.SIG_DFL)  # Ray's handlers would speak for the worker
    _serve_forked(parent, held, descriptor)


def _serve_forked(parent: int, held: Any, descriptor: int) -> None:
    gc.freeze()  # the parent's objects are neither copied by a collection nor finalised here
    # Python reseeds its own generator in a fork. The others would repeat in every fork.
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(random.getrandbits(63))
    _ChildServer(Connection(descriptor), held).serve(parent)


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(2 * _POLL_SECONDS)
    _kill_tree(_process(os.getpid()))


def _run_child(parent: int, descriptor: int, lifeline: int) -> None:
    if hasattr(fcntl, "F_SETSIG"):
        # Linux kills the group when the parent's end closes, even while a call holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    faulthandler.enable()
    connection = Connection(descriptor)
    sys.path[:] = connection.recv()
    _defer_package()
    _ChildServer(connection).serve(parent)


def _defer_package() -> None:
    """Run `rlfuse/__init__.py`, which imports torch, only if the code uses one of its names."""
    spec: Any = importlib.util.find_spec("rlfuse")
    package = sys.modules["rlfuse"] = importlib.util.module_from_spec(spec)

    def finish(name: str) -> Any:
        if name != "__all__" and name.startswith("_"):
            raise AttributeError(name)
        if importlib.util.find_spec(f"rlfuse.{name}"):
            return importlib.import_module(f"rlfuse.{name}")
        del vars(package)["__getattr__"]
        spec.loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = finish


def _run_command(owner: psutil.Process, words: Sequence[str]) -> None:
    """Become the command. It can't watch its owner, so a fork stays in its group as a guard."""
    command = _process(os.getpid())
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.closerange(0, 3)  # whoever reads the command's pipes must see them end with it
        while os.getppid() == command.pid and _is_running(owner):
            time.sleep(_POLL_SECONDS)
        known = _descendants(command)
        os.killpg(command.pid, signal.SIGTERM)
        _wait(lambda: os.getppid() != command.pid, _GRACE_SECONDS)
        _kill_tree(command, known)
        os._exit(1)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(words[0], list(words))


if __name__ == "__main__":
    if sys.argv[1] == "command":
        _run_command(_process(int(sys.argv[2])), sys.argv[3:])
    else:
        _run_child(*map(int, sys.argv[2:]))
