"""A time limit for calls that have none of their own, or ignore it."""

import math
import signal
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

# A call that hangs with the GIL held stops us too. The kernel then ends the process, this much later.
BACKSTOP_SECONDS = 10


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind on its thread. So end the process with `os._exit`."""
    outcome = futures.Future[T]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    signal.alarm(math.ceil(seconds) + BACKSTOP_SECONDS)
    threading.Thread(target=run, daemon=True).start()
    futures.wait([outcome], seconds)
    signal.alarm(0)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()
