"""The job's log, and how our own errors are kept out of the job."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("collexport")
_failed_stages: set[str] = set()


def say(level: int, message: str) -> None:
    # The prefix is part of the text because a job with no logging set-up prints the text alone.
    logger.log(level, "collexport: %s", message)


def warn(message: str) -> None:
    say(logging.WARNING, message)


def report_bug(stage: str) -> None:
    """Log the exception that is being handled, once per stage."""
    if stage not in _failed_stages:
        _failed_stages.add(stage)
        logger.warning("collexport: internal error in %s. The job goes on without it.", stage, exc_info=True)


@contextmanager
def contained(stage: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        report_bug(stage)
