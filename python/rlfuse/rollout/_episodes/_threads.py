"""Calls on daemon threads: unlike an executor's, one that hangs doesn't hold up the exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from rlfuse._user_code import describe_error
from rlfuse.rollout._episodes._world import EpisodeError

_Result = TypeVar("_Result")


def in_background(call: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # such as a user's sys.exit()
            future.set_exception(EpisodeError(describe_error(error)))

    threading.Thread(target=run, daemon=True).start()
    return future


def within(seconds: float, what: str, call: Callable[[], _Result]) -> _Result:
    future = in_background(call)
    if not wait([future], seconds).done:
        raise EpisodeError(overdue(what, seconds))
    return future.result()


def overdue(what: str, seconds: float) -> str:
    return f"{what} didn't answer within episode.timeout={seconds:g} s"
