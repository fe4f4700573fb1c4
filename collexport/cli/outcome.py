"""How a command ends."""

import sys

from collexport.settings import Settings, load

NO_FINDING = 0
FINDING = 1
COULD_NOT_TELL = 2
INTERRUPTED = 130


class CommandError(Exception):
    """One line that gives the problem and the remedy."""


def settings(**keywords: object) -> Settings:
    try:
        return load(keywords, lambda problem: print(f"collexport: {problem}", file=sys.stderr))
    except ValueError as error:
        raise CommandError(error) from None
