"""The program of a process that calls reward functions. It is run as a file, never imported."""

import fcntl
import importlib.util
import os
import pickle
import signal
import socket
import sys
import threading
from io import BufferedReader
from typing import Any


def _die_with_parent(lifeline: int) -> None:
    """End this process group when the pipe's other end closes, as it does if the parent dies."""
    if hasattr(fcntl, "F_SETSIG"):  # Linux then does it itself, even while a call holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _defer_package() -> None:
    """Run `rlfuse/__init__.py`, which imports torch, only if a function uses one of its names."""
    spec: Any = importlib.util.find_spec("rlfuse")
    package = sys.modules["rlfuse"] = importlib.util.module_from_spec(spec)

    def finish(name: str) -> Any:
        if name != "__all__" and (name.startswith("_") or name == "rewards"):
            raise AttributeError(name)
        del vars(package)["__getattr__"]
        spec.loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = finish


def _serve(requests: BufferedReader, channel: socket.socket) -> None:
    from rlfuse._user_code import describe_error
    from rlfuse.rewards import good_accuracy
    from rlfuse.rewards._calls import Outcome, call

    try:
        parts = pickle.loads(pickle.load(requests))
        functions = {index: part.load() for index, part in parts.items()}
        if any(part.built_in is good_accuracy for part in parts.values()):
            good_accuracy("", "$x$", "x + 1")  # sympy's imports aren't the first answer's time
    except Exception as error:
        channel.sendall(pickle.dumps(Outcome(error=f"failed to load: {describe_error(error)}")))
        return
    channel.sendall(pickle.dumps(Outcome()))
    while requests.peek():
        request = pickle.load(requests)
        try:
            index, arguments = pickle.loads(request)
        except Exception as error:
            outcome = Outcome(error=f"failed to receive its arguments: {describe_error(error)}")
        else:
            outcome = call(functions[index], parts[index].kwargs, arguments)
        channel.sendall(pickle.dumps(outcome))


def _main(descriptor: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    requests = channel.makefile("rb")
    sys.path[:] = pickle.load(requests)
    _defer_package()
    _serve(requests, channel)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]))
