"""What all commands share: their exit codes, their settings, and how they speak to the user."""

import sys
from contextlib import suppress

from collexport.export.text import printable
from collexport.settings import Settings, load

NO_FINDING = 0
FINDING = 1
COULD_NOT_TELL = 2
INTERRUPTED = 130


class CommandError(Exception):
    """One line that gives the problem and the remedy."""


def say(message: str) -> None:
    """On the standard error. If that is closed, or its reader has gone, the command goes on.

    `print` would then write to the standard output, which may be on its way to `eval` or to a JSON parser.
    """
    lines = "\n".join(map(printable, message.split("\n")))
    with suppress(OSError, AttributeError):
        sys.stderr.write(f"collexport: {lines}\n")
        sys.stderr.flush()


def settings(**keywords: object) -> Settings:
    try:
        return load(keywords, say)
    except ValueError as error:
        raise CommandError(error) from None
