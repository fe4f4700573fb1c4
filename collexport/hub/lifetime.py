"""When a job's own hub ends: soon after a clean finish, and only after lingering if the job failed."""

import os
import socket
import time
from contextlib import suppress

from collexport.events import SECOND_NS
from collexport.hub.jobs import Jobs
from collexport.hub.port import Door
from collexport.report import State
from collexport.wire import HubOrder

# Once rank 0 has gone, the others are taken to have gone too after this much silence.
QUIET_NS = 2 * SECOND_NS


class Lifetime:
    """The owner is the rank 0 that started this hub. `line` brings its farewell."""

    def __init__(self, order: HubOrder, line: socket.socket, jobs: Jobs, door: Door) -> None:
        self._order = order
        self._line = line
        self._jobs = jobs
        self._door = door
        self._farewell = ""
        self._owner_gone = False
        self._ended_ns: int | None = None

    def is_over(self) -> bool:
        now_ns = time.monotonic_ns()
        # In this order, or a farewell that comes between the two would be missed.
        self._owner_gone = self._owner_gone or not _is_running(self._order.owner_pid)
        with suppress(OSError):
            self._farewell += self._line.recv(64, socket.MSG_DONTWAIT).decode().strip()

        if self._door.answer(may_leave=self._owner_gone or bool(self._farewell)):
            return True
        if not (self._owner_gone or self._farewell == "disabled"):
            return False
        jobs = self._jobs.all
        if any(job.outcome is None and now_ns - job.heard_ns < QUIET_NS for job in jobs):
            return False

        if self._ended_ns is None:
            self._ended_ns = now_ns
            outcomes: dict[str, State] = {"finished": "finished", "stopped": "stopped", "disabled": "stopped"}
            self._jobs.close(outcomes.get(self._farewell, "failed"), now_ns)
        failed = self._farewell in ("", "failed") or any(job.outcome == "failed" for job in jobs)
        return not failed or now_ns - self._ended_ns >= self._order.linger_seconds * SECOND_NS


def _is_running(pid: int) -> bool:
    """A process that has ended but that its parent has not yet waited for does not count."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return True
