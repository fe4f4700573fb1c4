"""What the readers of recordings and of other tools' files have in common."""

from collections.abc import Callable

# Is told what is being done, and which share of that is done.
Progress = Callable[[str, float], None]


class UnreadableInput(Exception):
    """One line that names the input, what is wrong with it, and the remedy."""


def no_progress(task: str, share: float) -> None:
    """The Progress that shows nothing."""
