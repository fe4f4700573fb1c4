"""Decides when a job's own hub exits: soon after a clean finish, and after lingering otherwise."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress

from collexport.hub.jobs.registry import Jobs
from collexport.hub.jobs.restarts import encode_state
from collexport.hub.process.port_takeover import PortTakeover
from collexport.processes import is_running
from collexport.protocol import shared_memory_marker
from collexport.protocol.events import JOINING_LAUNCH, MILLISECOND_NS, SECOND_NS
from collexport.protocol.wire import ALSO_LISTEN, HubConfig
from collexport.report import ENDED_STATES

# Once rank 0 has gone, the others are taken to have gone too after this much silence.
QUIET_NS = 2 * SECOND_NS
# After the last rank has reported its exit, the hub waits this long for the exit codes.
EXIT_CODE_WAIT_NS = 2500 * MILLISECOND_NS
# With a target file, the hub waits for Prometheus to see the job's end. It scrapes once a minute by default.
SCRAPE_NS = 65 * SECOND_NS
# After a clean end, the hub stays up to this long for posts that the webhook has not taken yet.
WEBHOOK_WAIT_NS = 30 * SECOND_NS
_CLEAN = ("finished", "disabled")


class ShutdownPolicy:
    """The owner is the rank 0 that started this hub. It sends its outcome and new addresses on `control`."""

    def __init__(
        self,
        config: HubConfig,
        control: socket.socket,
        jobs: Jobs,
        takeover: PortTakeover,
        listen: Callable[[str], None],
    ) -> None:
        self._config = config
        self._control = control
        self._jobs = jobs
        self._takeover = takeover
        self._listen = listen
        self._owner_outcome = ""
        self._owner_gone = False
        self._ended_ns: int | None = None
        self._leaving_ns: int | None = None  # since the owner left, or the hub was signalled
        self._final_state_ns: int | None = None  # since the job has had its final state

    @property
    def is_owner_disabled(self) -> bool:
        return self._owner_outcome == "disabled"

    def is_over(self, must_end: bool) -> bool:
        now_ns = time.monotonic_ns()
        # In the other order, an outcome that arrives between the two checks would be missed.
        self._owner_gone = self._owner_gone or not is_running(self._config.owner_pid)
        self._read_control_socket()
        # Unless Slurm tracks a job by its cgroup, it does not know the hub for a part of the job.
        must_end |= self._config.step_pid is not None and not is_running(self._config.step_pid)

        if not (self._owner_gone or self._owner_outcome or must_end):
            # A hub that another rank has started in the absence of rank 0 makes way for that rank's.
            is_provisional = any(job.info.launch.startswith(JOINING_LAUNCH) for job in self._jobs.all)
            return self._takeover.accept_successor(bytes if is_provisional else None)
        self._leaving_ns = self._leaving_ns or now_ns
        is_done = self._is_done(now_ns)
        shared_memory_marker.sweep()

        # The next hub must wait for the verdict, or a job that restarts at once would have none.
        jobs = self._jobs.all
        has_final_state = all(job.has_ended for job in jobs) or self.is_owner_disabled
        since_ns = max(self._leaving_ns, self._ended_ns or 0)
        if not has_final_state and now_ns - since_ns < EXIT_CODE_WAIT_NS:
            return False
        self._final_state_ns = (self._final_state_ns or now_ns) if has_final_state else None
        if any(job.log.has_update_for_follower(job.report.state, now_ns) for job in jobs):
            return False
        if must_end or self._takeover.accept_successor(
            lambda: encode_state(self._jobs, self._config.torchrun_pid)
        ):
            return True
        awaits_webhook = not self._jobs.notifier.is_idle and now_ns - since_ns < WEBHOOK_WAIT_NS
        return is_done and not (awaits_webhook or self._awaits_scrape(now_ns))

    def _read_control_socket(self) -> None:
        with suppress(OSError):
            for line in self._control.recv(4096, socket.MSG_DONTWAIT).decode().splitlines():
                if line.startswith(ALSO_LISTEN):
                    self._listen(line.removeprefix(ALSO_LISTEN))
                else:
                    self._owner_outcome = line

    def _awaits_scrape(self, now_ns: int) -> bool:
        scraped_ns = self._jobs.scraped_ns
        if not (self._config.file_sd_dir and scraped_ns and self._final_state_ns):
            return False
        return scraped_ns < self._final_state_ns and now_ns - scraped_ns < SCRAPE_NS

    def _is_done(self, now_ns: int) -> bool:
        if not (self._owner_gone or self._owner_outcome):
            return False
        jobs = self._jobs.all
        for job in jobs:
            present = [tracked for tracked in job.ranks.values() if tracked.is_present]
            is_any_untracked = (
                len(job.ranks) < len(job.ranks.members)
                and now_ns - job.last_seen_ns < QUIET_NS + job.interval_ns
            )
            if is_any_untracked or job.untracked.has_backlog:
                return False
            if any(tracked.is_local or now_ns - tracked.heard_of_ns < QUIET_NS for tracked in present):
                return False
            if self._owner_outcome not in _CLEAN:
                job.mark_all_gone(now_ns)

        self._ended_ns = self._ended_ns or now_ns
        states = {job.report.state for job in jobs}
        # The analysis watches a process that outlives its training for a limited time, or until it hangs.
        if states.isdisjoint((*ENDED_STATES, "hung")) and any(
            job.ranks.is_any_exiting(now_ns) for job in jobs
        ):
            self._ended_ns = None
            return False
        is_unclean = self._owner_outcome not in _CLEAN and states != {"finished"}
        if states & {"failed", "stopped", "hung"} or is_unclean:
            return now_ns - self._ended_ns >= self._config.linger_seconds * SECOND_NS
        # A rank may still fail after it has reported its exit, but its process may also live on for hours.
        exits = [d for job in jobs for d in job.analyzer.exits]
        all_clean = self._owner_gone and all(d.is_clean and d.gone_ns is not None for d in exits)
        return all_clean or now_ns - self._ended_ns >= EXIT_CODE_WAIT_NS
