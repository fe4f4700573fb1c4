"""When a job's own hub ends: soon after a clean finish, and after lingering otherwise."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from collexport.hub.jobs.registry import Jobs
from collexport.hub.jobs.restarts import legacy_of
from collexport.hub.process.port_takeover import PortTakeover
from collexport.protocol import node_marker
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS
from collexport.protocol.wire import ALSO_LISTEN, HubConfig

# Once rank 0 has gone, the others are taken to have gone too after this much silence.
QUIET_NS = 2 * SECOND_NS
# How long after the last farewell we wait for the exit codes.
AFTERWORD_NS = 2500 * MILLISECOND_NS
# With a target file we wait for Prometheus to see the job's end. By default it scrapes once a minute.
SCRAPE_NS = 65 * SECOND_NS
_CLEAN = ("finished", "disabled")


class Lifetime:
    """The owner is the rank 0 that started this hub. `line` brings its farewell, and further addresses."""

    def __init__(
        self,
        order: HubConfig,
        line: socket.socket,
        jobs: Jobs,
        door: PortTakeover,
        listen: Callable[[str], None],
    ) -> None:
        self._order = order
        self._line = line
        self._jobs = jobs
        self._door = door
        self._listen = listen
        self._farewell = ""
        self._owner_gone = False
        self._ended_ns: int | None = None
        self._leaving_ns: int | None = None  # since the owner went, or we were told to go
        self._judged_ns: int | None = None  # since the job has its last state

    @property
    def is_owner_disabled(self) -> bool:
        return self._farewell == "disabled"

    def is_over(self, is_told_to_end: bool) -> bool:
        now_ns = time.monotonic_ns()
        # In this order, or a farewell that comes between the two would be missed.
        self._owner_gone = self._owner_gone or not _is_running(self._order.owner_pid)
        self._hear_owner()

        if not (self._owner_gone or self._farewell or is_told_to_end):
            return self._door.answer(None)
        self._leaving_ns = self._leaving_ns or now_ns
        is_done = self._is_done(now_ns)
        node_marker.sweep()

        # A successor at the door waits for the verdict, or a job that restarts at once would have none.
        jobs = self._jobs.all
        is_judged = all(job.has_ended for job in jobs) or self.is_owner_disabled
        since_ns = max(self._leaving_ns, self._ended_ns or 0)
        if not is_judged and now_ns - since_ns < AFTERWORD_NS:
            return False
        self._judged_ns = (self._judged_ns or now_ns) if is_judged else None
        if any(job.voice.owes_its_follower(job.report.state, now_ns) for job in jobs):
            return False
        if is_told_to_end or self._door.answer(lambda: legacy_of(jobs, self._order.agent_pid)):
            return True
        return is_done and not self._awaits_scrape(now_ns)

    def _hear_owner(self) -> None:
        with suppress(OSError):
            for line in self._line.recv(4096, socket.MSG_DONTWAIT).decode().splitlines():
                if line.startswith(ALSO_LISTEN):
                    self._listen(line.removeprefix(ALSO_LISTEN))
                else:
                    self._farewell = line

    def _awaits_scrape(self, now_ns: int) -> bool:
        scraped_ns = self._jobs.scraped_ns
        if not (self._order.file_sd_dir and scraped_ns and self._judged_ns):
            return False
        return scraped_ns < self._judged_ns and now_ns - scraped_ns < SCRAPE_NS

    def _is_done(self, now_ns: int) -> bool:
        if not (self._owner_gone or self._farewell):
            return False
        jobs = self._jobs.all
        for job in jobs:
            present = [member for member in job.members.values() if member.is_present]
            if any(member.is_watched or now_ns - member.heard_ns < QUIET_NS for member in present):
                return False
            if self._farewell not in _CLEAN:
                job.give_up_on_all(now_ns)

        self._ended_ns = self._ended_ns or now_ns
        states = {job.report.state for job in jobs}
        if states & {"failed", "stopped"} or (self._farewell not in _CLEAN and states != {"finished"}):
            return now_ns - self._ended_ns >= self._order.linger_seconds * SECOND_NS
        # A rank may yet exit with an error after its farewell, but a process may also live on for hours.
        departures = [d for job in jobs for d in job.analyzer.exits]
        all_clean = self._owner_gone and all(d.is_clean and d.gone_ns is not None for d in departures)
        return all_clean or now_ns - self._ended_ns >= AFTERWORD_NS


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
