"""The background thread: sends batches, keeps the latest report, and logs what the hub says."""

import signal
import threading
import time
from dataclasses import replace
from datetime import datetime

from collexport.events import MILLISECOND_NS, Batch, Farewell
from collexport.probe import ends
from collexport.probe.batches import Batcher
from collexport.probe.client import Client, HubError
from collexport.probe.discovery import GivenHub, NoHub
from collexport.probe.log import contained, say, warn
from collexport.report import Report, State, parse_report, timestamp
from collexport.wire import Reply

INTERVAL_SECONDS = 0.5
MAX_INTERVAL_SECONDS = 30.0
# A report that is older than this, beyond the hub's interval, no longer says how the job is.
STALE_SECONDS = 10.0
# Ample for a Work to get from our kernel to its caller.
HAND_OVER_NS = 200 * MILLISECOND_NS
# After `disable()` the thread stays for this long, so that switching off and on starts no new hub.
PAUSE_SECONDS = 1.0


class Sender:
    def __init__(self, batcher: Batcher, hub: GivenHub) -> None:
        self._batcher = batcher
        self._hub = hub
        self._client: Client | None = None
        self._unsent: Batch | None = None
        self._interval = INTERVAL_SECONDS
        self._logged = ""
        self._report: Report | None = None
        self._replied_at = 0.0
        self._problem: str | None = None
        self._warned = False
        self._farewell: Farewell | None = None
        self._paused_at: float | None = None
        self._changing = threading.Lock()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="collexport", daemon=True)
        self._thread.start()

    def pause(self) -> None:
        self._paused_at = self._paused_at or time.monotonic()

    def resume(self) -> bool:
        """False if it is too late for that."""
        with self._changing:
            if self._farewell is None:
                self._paused_at = None
            return self._farewell is None

    def leave(self, farewell: Farewell) -> None:
        if self._farewell is None:
            self._farewell = farewell
            self._hub.leave(farewell)
            self._leaving.set()

    def join(self, seconds: float) -> bool:
        """Give the last batch a bounded time, and none if the hub is failing anyway."""
        if self._problem is None:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        """In a forked child."""
        self._hub.close()
        if self._client is not None:
            self._client.abandon()

    def report(self) -> Report:
        report, problem = self._report, self._problem
        if self._paused_at is not None:
            return self._without_verdict("unknown", "collexport is disabled")
        if report is not None and self._farewell is not None:
            return report
        if problem is not None:
            return self._without_verdict("unknown", problem)
        if report is None:
            return self._without_verdict("starting", "waiting for the hub's first report")
        if time.monotonic() - self._replied_at > self._interval + STALE_SECONDS:
            return self._without_verdict("unknown", "the hub's latest report is out of date")
        return report

    def _without_verdict(self, state: State, summary: str) -> Report:
        job = self._batcher.job
        now = timestamp(datetime.now())
        blank = Report(
            job=job.name, world_size=job.world_size, generated_at=now, state=state, summary=summary
        )
        return replace(blank, run_id=self._report.run_id) if self._report else blank

    def _run(self) -> None:
        with contained("the sender"):
            # A job may have made SIGPIPE fatal, and a dead hub would raise it here.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
            self._exchange()
            while not self._leaving.wait(self._interval):
                self._exchange()
                ends.release_works(HAND_OVER_NS)
                with self._changing:
                    if self._paused_at is not None and time.monotonic() - self._paused_at >= PAUSE_SECONDS:
                        self.leave("disabled")
            if self._unsent is None or self._exchange():
                self._exchange(self._farewell)
            if self._client is not None:
                self._client.close()
            self._hub.close()

    def _exchange(self, farewell: Farewell | None = None) -> bool:
        try:
            client = self._connect()
        except NoHub as error:
            self._trouble(str(error))
            return False
        if client is None:
            return False
        # A batch that failed is sent again. Meanwhile the ring fills, and counts what it drops.
        self._unsent = self._unsent or self._batcher.take(farewell)
        try:
            self._take_reply(client.send(self._unsent, self._logged))
        except HubError as error:
            reason = self._hub.doubt() or error
            self._trouble(
                f"the hub at {client.address.url} takes no events ({reason}). The job is not affected, "
                "but there is no verdict until the hub is back."
            )
            return False
        self._unsent = self._problem = None
        self._hub.reached()
        return True

    def _connect(self) -> Client | None:
        address = self._hub.find()
        if address is None:
            return None
        if self._client is None or self._client.address != address:
            self._client = Client(address, self._hub.first_reply_seconds)
        return self._client

    def _take_reply(self, reply: Reply) -> None:
        try:
            self._report = parse_report(reply.report)
            self._interval = min(max(reply.interval_seconds, INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
            self._replied_at = time.monotonic()
            for self._logged, level, text in reply.messages:
                say(level, text)
        except (LookupError, TypeError, ValueError) as error:
            raise HubError(f"its reply makes no sense: {error!r}") from error

    def _trouble(self, problem: str) -> None:
        self._problem = problem
        if not self._warned and self._hub.should_warn(ever_reached=self._report is not None):
            self._warned = True
            warn(problem)
