"""Finds out which processes share memory, without any message between them.

The first process writes a random token to a segment, and all that can read that token are on its node. There
is one segment for each user. Readers hold a shared lock on it, and the last to leave removes it.
"""

import fcntl
import os
import secrets
import time
from contextlib import suppress

SHARED_MEMORY = "/dev/shm"
TOKEN_BYTES = 16
# Whoever removes the segment has it locked for some microseconds.
TRIES = 20
PAUSE_SECONDS = 0.001


class NodeMarker:
    """Keep it until all ranks have read their token. `token` is empty where there is no shared memory."""

    def __init__(self) -> None:
        self.token = ""
        self._held: list[int] = []  # the descriptor; any thread may pop it
        with suppress(OSError):
            for _ in range(TRIES):
                if self._read():
                    return
                time.sleep(PAUSE_SECONDS)
        self.release()

    def release(self) -> None:
        with suppress(IndexError, OSError), open(self._held.pop(), "rb") as segment:
            fcntl.flock(segment, fcntl.LOCK_UN)
            sweep()

    def abandon(self) -> None:
        """Close the descriptor without unlocking, since a forked child shares the lock with its parent."""
        with suppress(IndexError, OSError):
            os.close(self._held.pop())

    def _read(self) -> bool:
        self.abandon()
        self._held.append(fd := os.open(_path(), os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600))
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if (status := os.fstat(fd)).st_nlink == 0:
            return False
        if status.st_size < TOKEN_BYTES:  # If several write at once, the first token counts.
            os.write(fd, secrets.token_bytes(TOKEN_BYTES))
        self.token = os.pread(fd, TOKEN_BYTES, 0).hex()
        return True


def sweep() -> None:
    """Remove the segment if nobody holds it, as after a kill."""
    with suppress(OSError), open(os.open(_path(), os.O_RDWR | os.O_NOFOLLOW), "rb") as segment:
        fcntl.flock(segment, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(segment.fileno()).st_nlink:
            os.unlink(_path())


def _path() -> str:
    return f"{SHARED_MEMORY}/collexport-node-{os.getuid()}"
