"""Reports for a rank that waits for rank 0 in `init_process_group`.

Without rank 0 there may be neither a store nor a hub, so the rank's sender has nobody to report to.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256

from collexport.probe.log import contained, log_message
from collexport.probe.transport.agent_link import AgentLink
from collexport.probe.transport.discovery import HubLocator, NoHub, OwnHubLocator, job_info, shared_hub
from collexport.probe.transport.store_lookup import StoreLookup
from collexport.protocol.events import (
    JOINING_LAUNCH,
    SECOND_NS,
    Batch,
    Event,
    ExitInfo,
    Joining,
    RankIdentity,
)
from collexport.protocol.hang_limit import join_limit_ns
from collexport.protocol.local import HubError
from collexport.protocol.wire import clock_id
from collexport.settings import Settings

# It begins this long before the wait is a hang, since a hub takes a moment to start.
LEAD_NS = 3 * SECOND_NS
# The end of `init_process_group` waits this long for the last batch.
STOP_SECONDS = 1.0


class JoinReporter:
    """Its batches make up a run of their own, which ends as soon as the rank has found the job's hub."""

    def __init__(
        self,
        settings: Settings,
        rank: int,
        size: int,
        place: str,
        joining: Joining,
        has_hub: Callable[[], bool],
    ) -> None:
        """`place` names the store that the ranks meet at."""
        host, member = socket.gethostname(), secrets.token_hex(8)
        self._batch = Batch(
            job=job_info(settings, JOINING_LAUNCH + place, size),
            source=RankIdentity(rank, member, settings.node_name, host, os.getpid(), clock_id(), "python"),
            until_ns=joining.since_ns,
            position=0,
            columns=[()] * len(Event._fields),
            is_connecting=True,
            joining=joining,
        )
        limit_ns = join_limit_ns(settings.hang_after_seconds, joining)
        self._delay_seconds = max(limit_ns - LEAD_NS, limit_ns // 2) / SECOND_NS
        self._settings, self._has_hub = settings, has_hub
        self._farewell = ExitInfo("disabled", joining.since_ns)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="collexport-joining", daemon=True)
        self._thread.start()

    def stop(self, failure: ExitInfo | None) -> None:
        self._farewell = failure or self._farewell
        self._stopping.set()
        self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        if self._stopping.wait(self._delay_seconds) or self._has_hub():
            return
        with contained("the sender"), suppress(HubError, NoHub, OSError), ExitStack() as cleanup:
            hub = self._choose_hub(cleanup)
            cleanup.callback(hub.close)
            cleanup.callback(lambda: hub.leave(self._farewell.outcome))
            if address := hub.find():
                link = AgentLink(address, hub.first_reply_seconds, self._batch.job, self._batch.source, {})
                cleanup.callback(link.close)
                self._report(link)

    def _choose_hub(self, cleanup: ExitStack) -> HubLocator:
        """Raises OSError on all waiting ranks of a node but one, which starts a hub for itself."""
        settings, no_store = self._settings, StoreLookup(None)
        if settings.hub:
            return HubLocator(shared_hub(settings), no_store, self._batch.source.rank)
        name = f"\0collexport/{os.getuid()}/{sha256(self._batch.job.launch.encode()).hexdigest()}"
        cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(name)
        return OwnHubLocator(settings, no_store, world_size=1)

    def _report(self, link: AgentLink) -> None:
        logged, farewell, seconds = "", None, 0.0
        while farewell is None:
            if self._stopping.wait(seconds) or self._has_hub():
                farewell = self._farewell
            batch = replace(self._batch, until_ns=time.monotonic_ns(), farewell=farewell)
            reply = link.send(batch, logged, etag="none")
            for id, level, text in reply.messages:
                log_message(level, text)
                logged = id
            seconds = reply.interval_seconds
