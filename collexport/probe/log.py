"""Writes to the job's log, and keeps the probe's own errors from reaching the job."""

import logging
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from collexport.probe.capture.call_site import CodeOwner, owner_of, user_line
from collexport.protocol.events import HandledError

T = TypeVar("T")

MAX_ERROR_LENGTH = 500
logger = logging.getLogger("collexport")
error_counts = Counter[str]()  # by stage


def log_message(level: int, message: str) -> None:
    # The prefix is part of the text because a job with no logging set-up prints the text alone.
    text = "collexport: %s"
    if logger.isEnabledFor(level) or logger.level or not logger.isEnabledFor(logging.WARNING):
        logger.log(level, text, message)
    # Where the report and the recording are must be in the log of a job that has chosen no level for us.
    elif receiver := logger if logger.hasHandlers() else logging.lastResort:
        receiver.handle(logger.makeRecord(logger.name, level, __file__, 0, text, (message,), None))


def warn(message: str) -> None:
    log_message(logging.WARNING, message)


def error_text(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)  # a SyntaxError's place comes first, and notes last
    return next(line for line in lines if not line.startswith(" ")).strip()[:MAX_ERROR_LENGTH]


def raised_at(error: BaseException) -> str | None:
    stack = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return user_line(reversed(stack))


def as_handled(error: BaseException | None, max_length: int = MAX_ERROR_LENGTH) -> HandledError | None:
    """Describes an exception that a thread is handling, unless it only ends an iteration."""
    if error is None or isinstance(error, (GeneratorExit, StopIteration)):
        return None
    return HandledError(error_text(error)[:max_length], raised_at(error))


def reraise_if_from_job() -> None:
    """A signal's handler can run in the middle of our code, and what it raises belongs to the job."""
    owners = {owner_of(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(sys.exc_info()[2])}
    if owners & {CodeOwner.USER, CodeOwner.LIBRARY} and threading.current_thread() is threading.main_thread():
        raise


def report_bug(stage: str) -> None:
    """Count the exception that is being handled, and log it once per stage."""
    reraise_if_from_job()
    error_counts[stage] += 1
    if error_counts[stage] == 1:
        logger.warning("collexport: internal error in %s. The job goes on without it.", stage, exc_info=True)


@contextmanager
def contained(stage: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        report_bug(stage)


def unless_failed(stage: str, function: Callable[[], T]) -> T | None:
    """Runs an optional stage. Its first error switches it off, and the result is then None."""
    if stage not in error_counts:
        with contained(stage):
            return function()
    return None
