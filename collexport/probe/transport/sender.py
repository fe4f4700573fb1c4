"""Runs the background thread that sends batches, applies the hub's replies and logs its messages."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

from collexport.probe import user_annotations
from collexport.probe.capture import work_tracking
from collexport.probe.capture.install import kernels
from collexport.probe.device.timer import timer
from collexport.probe.integrations.run_wrapper import send_hub_address
from collexport.probe.log import contained, log_message, unless_failed, warn
from collexport.probe.transport.agent_link import AgentLink
from collexport.probe.transport.batcher import Batcher
from collexport.probe.transport.discovery import HubLocator, NoHub
from collexport.probe.transport.exit_notices import exit_notices
from collexport.probe.transport.report_cache import ReportCache
from collexport.protocol.events import SECOND_NS, Batch, ExitInfo
from collexport.protocol.local import HubError
from collexport.protocol.ring import EXIT_INFO
from collexport.protocol.wire import JOIN_SECONDS_PER_RANK
from collexport.report import ENDED_STATES, Report

INTERVAL_SECONDS = 0.5
MAX_INTERVAL_SECONDS = 30.0
# The first retries are quick, so that the agent gets the ring even if the job dies at once.
FIRST_RETRY_SECONDS = 0.01
# A rank that has failed waits this long for the verdict, so that the job's log and the webhook get it.
VERDICT_WAIT_SECONDS = 1.2
VERDICT_POLL_SECONDS = 0.1
# After `disable()` the thread stays for this long, so that switching off and on starts no new hub.
PAUSE_SECONDS = 1.0
# A rank that is still in `init_process_group` reports to the hub only after this long.
CONNECTING_SECONDS = 2.0
# The training thread waits this long for the sender to finish a lookup in the store.
LOOKUP_LOCK_SECONDS = 0.25


class Sender:
    def __init__(self, batcher: Batcher, hub: HubLocator, when_all_report: Callable[[], None]) -> None:
        self._batcher = batcher
        self._hub = hub
        self._when_all_report = when_all_report
        self._reports = ReportCache(batcher.job)
        self._link: AgentLink | None = None
        self._unsent: Batch | None = None
        self._interval = FIRST_RETRY_SECONDS
        self._wants_stack = False
        self._logged = ""
        self._problem: str | None = None
        self._warned = self._saw_mismatch = self._is_exiting = self._is_settled = False
        self._farewell: ExitInfo | None = None
        self._keeps_reporting = False  # after its farewell, so that a hang on the way out is seen
        self._last_batch: Batch | None = None  # the latest with a farewell that the hub has taken
        self._paused_at: float | None = None
        self._pause_lock = threading.Lock()
        self._lookup_lock = threading.Lock()
        self._may_begin = threading.Event()
        self._has_left = threading.Event()  # the farewell has been sent, or cannot be
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()  # `put` takes no lock that can be held
        self._thread = threading.Thread(target=self._run, name="collexport", daemon=True)

    @property
    def has_found_hub(self) -> bool:
        return self._link is not None

    def start(self, wait_for_init: bool) -> None:
        """With `wait_for_init`, the thread first gives `init_process_group` a moment to return."""
        if not wait_for_init:
            self._may_begin.set()
        self._thread.start()

    def note_connected(self, quick_store: AbstractContextManager[None] | None) -> None:
        """The group is initialised. With `quick_store`, the agent gets the ring before any collective."""
        self._hub.since = time.monotonic()
        if quick_store and self._link is None and self._lookup_lock.acquire(timeout=LOOKUP_LOCK_SECONDS):
            try:
                with quick_store, suppress(NoHub):
                    self._connect()
            finally:
                self._lookup_lock.release()
        self._wakeup.put(None)
        self._may_begin.set()

    def _connect(self) -> AgentLink | None:
        address, batcher = self._hub.find(), self._batcher
        if address is None:
            return None
        if self._link is None or self._link.address != address:
            if self._link is not None:
                self._link.close()
            send_hub_address(batcher.source, address)
            if self._hub.launch:
                batcher.job = replace(batcher.job, launch=self._hub.launch)
            fds = {}
            if (notices := exit_notices.new_pipe(batcher.source.origin)) is not None:
                fds["notices"] = notices
            if batcher.ring.fd >= 0:
                fds["ring"] = os.dup(batcher.ring.fd)
            self._link = AgentLink(address, self._hub.first_reply_seconds, batcher.job, batcher.source, fds)
        return self._link

    def pause(self) -> None:
        self._paused_at = self._paused_at or time.monotonic()

    def resume(self) -> bool:
        """Undo `pause`. Returns False if the sender has already left the job."""
        with self._pause_lock:
            if self._farewell is None:
                self._paused_at = None
            return self._farewell is None

    def leave(self, farewell: ExitInfo) -> None:
        if self._farewell is None:
            if not self._may_begin.is_set():  # Initialisation failed at once, and the job may well retry.
                farewell = ExitInfo("disabled", farewell.time_ns)
            self._batcher.ring.rank_info.put(EXIT_INFO, farewell)
            self._keeps_reporting = farewell.outcome == "finished" and not farewell.is_final
            self._farewell = farewell
            self._hub.leave(farewell.outcome)
            self._wakeup.put(None)
            self._may_begin.set()

    def stop_reporting(self, failure: ExitInfo | None = None) -> None:
        """End the reports that follow a clean farewell. `failure` then takes the place of that."""
        if self._keeps_reporting:
            if failure is not None:
                self._batcher.ring.rank_info.put(EXIT_INFO, failure)
                self._farewell = failure
            self._keeps_reporting = False
            self._wakeup.put(None)

    def stop_at_exit(self) -> None:
        """End the thread without a further batch. The hub then waits for the exit code."""
        self._is_exiting = True
        self._wakeup.put(None)
        exit_notices.send_exit_code()

    def wait_for_farewell(self, seconds: float) -> None:
        if self._problem is None:
            self._has_left.wait(seconds)

    def join(self, seconds: float) -> bool:
        """Wait a bounded time for the last batch, and not at all if the hub is failing anyway."""
        if self._problem is None:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        """Close a forked child's copies of the descriptors."""
        self._hub.close()
        self._batcher.ring.close()
        if self._link is not None:
            self._link.close()

    def report(self) -> Report:
        if self._paused_at is not None:
            return self._reports.without_verdict("unknown", "collexport is disabled")
        return (self._farewell and self._reports.report) or self._reports.current(self._problem)

    def _run(self) -> None:
        with contained("the sender"):
            # A job may have made SIGPIPE fatal, and a dead store would raise it here.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
            self._may_begin.wait(CONNECTING_SECONDS)
            if self._farewell is None:
                self._may_begin.set()
            self._wait_for_turn()
            while self._farewell is None:
                self._exchange()
                self._wait_for_next_batch()
        if (
            self._farewell is None
        ):  # The loop has failed. Without an exit, the hub would take the rank for frozen.
            self.pause()
            self.leave(ExitInfo("disabled", time.monotonic_ns()))
        assert self._farewell is not None
        with contained("the sender"):
            must_report = self._link is not None or self._farewell.outcome != "disabled"
            is_heard = must_report and (self._unsent is None or self._exchange())
            is_heard = is_heard and self._exchange(self._farewell)
            self._has_left.set()
            if is_heard and self._link is not None:
                self._report_until_exit(self._link)
            if self._link is not None:
                self._link.close()
            self._hub.close()
            self._batcher.ring.close()

    def _wait_for_turn(self) -> None:
        deadline = time.monotonic() + JOIN_SECONDS_PER_RANK * self._batcher.source.rank
        while self._farewell is None and (seconds := deadline - time.monotonic()) > 0:
            time.sleep(min(seconds, INTERVAL_SECONDS))

    def _report_until_exit(self, link: AgentLink) -> None:
        """Repeat the farewell with a stack, until the job is over. This touches nothing of torch's."""
        deadline = None
        while last := self._last_batch:
            if last.farewell and last.farewell.outcome == "failed" and not self._is_settled:
                deadline = deadline or time.monotonic() + VERDICT_WAIT_SECONDS
                if time.monotonic() > deadline:
                    return
            elif not last.keeps_reporting or self.report().state in ENDED_STATES:
                return
            with suppress(queue.Empty):
                self._wakeup.get(timeout=VERDICT_POLL_SECONDS if deadline else self._pause_seconds())
            if self._is_exiting:
                return
            batch = replace(
                last.without_events(time.monotonic_ns()),
                stack=self._batcher.stack(self._wants_stack and not deadline),
                expects_wait=bool(user_annotations.open_blocks),
                farewell=self._farewell,
                keeps_reporting=self._keeps_reporting,
            )
            try:
                self._send(link, batch)
            except HubError:
                self._keeps_reporting, self._last_batch = False, None
                return
            self._last_batch = batch

    def _pause_seconds(self) -> float:
        """The ranks of a node send together, so that their agent can post all their batches as one."""
        due_ns = self._link and self._link.due_ns
        left = (due_ns - time.monotonic_ns()) / SECOND_NS if due_ns else 0
        return left if left > 0 else self._interval

    def _wait_for_next_batch(self) -> None:
        if self._sample_until(time.monotonic() + self._pause_seconds()):
            return
        if self._interval < INTERVAL_SECONDS:
            self._interval = min(1.5 * self._interval, INTERVAL_SECONDS)
        work_tracking.release_stale()
        if self._paused_at is None:
            kernels.follow_build()
        with self._pause_lock:
            if self._paused_at is not None and time.monotonic() - self._paused_at >= PAUSE_SECONDS:
                self.leave(ExitInfo("disabled", time.monotonic_ns()))

    def _sample_until(self, deadline: float) -> bool:
        """Take samples until the deadline. Returns True if the thread was woken earlier."""
        sampler = self._batcher.sampler
        while (now := time.monotonic()) < deadline:
            seconds = min(deadline - now, pause_seconds := sampler.pause_seconds())
            with suppress(queue.Empty):
                self._wakeup.get(timeout=seconds)
                return True
            if self._paused_at is None:
                late_ns = max(0, int((time.monotonic() - now - seconds) * SECOND_NS))
                unless_failed("sampling", partial(sampler.sample, late_ns, seconds == pause_seconds))
        return False

    def _exchange(self, farewell: ExitInfo | None = None) -> bool:
        try:
            with self._lookup_lock:
                link = self._connect()
        except NoHub as error:
            self._set_problem(str(error))
            return False
        if link is None:
            return False
        # A batch that failed is sent again. Meanwhile the ring fills, and counts what it drops.
        if self._unsent is None:
            batch = self._batcher.take(farewell, self._wants_stack)
            if farewell and self._keeps_reporting:
                batch = replace(batch, keeps_reporting=True)
            self._unsent = batch
        try:
            self._send(link, self._unsent)
        except HubError as error:
            reason = self._hub.on_failure() or str(error)  # `error` would make a cycle that holds the batch
            problem = f"the hub at {link.address.url} takes no events ({reason}). The job is not affected, "
            if is_mismatch := error.failure == "version":
                problem += "but there is no verdict until then."
            elif error.failure == "unreachable" and not self._reports.report and self._hub.advice():
                source = self._batcher.source
                problem += f"but rank {source.rank} ({source.node}) is not monitored. {self._hub.advice()}"
            else:
                problem += "but there is no verdict until the hub is back."
            self._set_problem(problem, is_mismatch)
            return False
        if self._problem is not None:  # That batch was old, and the hub waits for a fresh one.
            self._wakeup.put(None)
        self._last_batch = self._unsent if farewell else None
        self._unsent = self._problem = None
        report = self._reports.report
        self._hub.on_success(by_all := report is not None and report.ranks_reporting == report.world_size)
        if by_all:
            self._when_all_report()
        return True

    def _send(self, link: AgentLink, batch: Batch) -> None:
        batch = replace(batch, got_sigterm=exit_notices.got_sigterm())
        reply = link.send(batch, self._logged, self._reports.etag)
        try:
            self._is_settled = reply.is_settled
            self._interval = min(max(reply.interval_seconds, INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
            self._wants_stack = reply.wants_stack
            self._batcher.sampler.dense = reply.wants_dense_samples
            self._batcher.sampler.mean_seconds = reply.sample_seconds
            timer.is_watched = reply.wants_dense_samples or reply.wants_stack
            # The messages are logged first, since a callback on the report may end the process.
            ids = [id for id, _, _ in reply.messages]
            messages = reply.messages[ids.index(self._logged) + 1 if self._logged in ids else 0 :]
            for self._logged, level, text in messages:
                log_message(level, text)
            self._reports.update(reply, self._interval)
        except (LookupError, TypeError, ValueError) as error:
            raise HubError(f"its reply makes no sense: {error!r}") from error
        if messages:  # Confirm them now, or another rank may log them again.
            self._wakeup.put(None)

    def _set_problem(self, problem: str, is_mismatch: bool = False) -> None:
        self._problem = problem
        self._batcher.sampler.dense = timer.is_watched = False
        self._batcher.sampler.mean_seconds = None
        if self._batcher.is_connecting:
            return
        if is_mismatch:
            # This is logged even after another warning, since a hub is down for a while when it is upgraded.
            should_warn = not self._saw_mismatch and self._hub.is_elected("version")
            self._saw_mismatch = True
        else:
            should_warn = not self._warned and self._hub.should_warn(self._reports.report is not None)
        if should_warn:
            self._warned = True
            warn(problem)
