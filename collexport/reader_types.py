"""Defines the error and the progress callback that all readers of recordings and traces share."""

from collections.abc import Callable
from pathlib import Path

# A reader calls this with the name of its current task, and the share of the task that is done.
Progress = Callable[[str, float], None]


class UnreadableInput(Exception):
    """The message is one line that names the input, what is wrong with it, and the remedy."""


def unknown_kind(path: Path) -> UnreadableInput:
    return UnreadableInput(
        f"{path} is no input of a known kind. Give a job's log, its torch.profiler traces, its Flight "
        "Recorder dumps, a recording, or an event table (CSV)."
    )


def no_progress(task: str, share: float) -> None:
    """Ignores the progress of a reader."""
