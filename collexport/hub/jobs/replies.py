"""Builds the replies to a job's ranks: one for each that is tracked, and a common one for the others."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from collexport.hub.jobs.reply_cache import ReplyCache
from collexport.protocol.events import SECOND_NS
from collexport.protocol.wire import Reply, Request
from collexport.sums import messages

if TYPE_CHECKING:
    from collexport.hub.jobs.job import Job

# The agents take the stacks of at most this many ranks from outside.
MAX_THREAD_DUMPS = 4
# While the search for stragglers is paused, ranks leave this many times as long between their samples.
PAUSED_SAMPLING = 4
# A common reply goes to every node, so a long one is renewed less often.
COMMON_BYTES_PER_SECOND = 20_000


class Replies:
    def __init__(self, job: "Job") -> None:
        self._job = job
        self._cache = ReplyCache()
        self._stuck: Collection[int] = ()  # the ranks whose threads the agents are to dump
        self._common_due_ns = 0
        self._etag = ""

    def to(self, request: Request, now_ns: int, is_all_sent: bool = True) -> Reply:
        job, rank, summing = self._job, request.batch.source.rank, self._job.summing
        # Only unbroken samples tell slow links from a want of cores.
        wants_samples = not summing.is_paused or job.analyzer.focus().suspects_transfers
        is_abridged, slowness = request.batch.is_abridged, PAUSED_SAMPLING if summing.is_paused else 1
        is_tracked = not summing.is_on or rank in job.ranks or (summing.wants(rank) and not is_abridged)
        may_log = not (request.observation or request.relayed) and (is_abridged or not summing.is_on)
        return replace(
            self._common(request.etag, now_ns, is_all_sent),
            wants_dense_samples=wants_samples and rank in job.snapshot.densely_sampled,
            messages=job.log.for_rank(rank, request.batch.farewell, now_ns) if may_log else [],
            sample_seconds=job.snapshot.steps.sample_seconds(rank) * slowness,
            wants_thread_dump=rank in self._stuck,
            assignment=job.assignment(rank) if summing.is_on else None,
            is_tracked=is_tracked,
        )

    def publish_common(self, now_ns: int) -> None:
        if (summing := self._job.summing).tracks_all or now_ns < self._common_due_ns:
            return
        reply = self._common(self._etag, now_ns, is_all_sent=True)
        if reply.ranks and (table := reply.ranks[1]):
            self._etag = reply.ranks[0]
            summing.publish(messages.RANK_TABLE, self._etag, table.encode())
        text = json.dumps(vars(replace(reply, ranks=None)), separators=(",", ":")).encode()
        summing.publish(messages.REPLY, str(now_ns), text)
        sending_ns = len(text) * SECOND_NS // COMMON_BYTES_PER_SECOND
        self._common_due_ns = now_ns + max(summing.interval_ns // 2, sending_ns)

    def choose_thread_dumps(self, silent: Collection[int]) -> None:
        """A silent rank's stacks are taken ahead of a hang, since it gives none itself."""
        job = self._job
        hangs = (f for f in job.report.findings if f.kind == "hang" and not f.evidence.get("working"))
        hung = [rank for hang in hangs for rank in hang.ranks or (0,)]
        is_expected = silent and any(m.latest and m.latest.expects_wait for m in job.ranks.values())
        nearly_hung = silent if job.snapshot.wants_stacks and not is_expected else []
        self._stuck = [] if job.has_ended else list(dict.fromkeys([*nearly_hung, *hung]))[:MAX_THREAD_DUMPS]

    def _common(self, etag: str, now_ns: int, is_all_sent: bool) -> Reply:
        """`etag` names the table of ranks that the receiver has."""
        job = self._job
        report, ranks = self._cache.for_rank(job.report, etag, now_ns)
        wants_stack = job.snapshot.wants_stacks or job.buffer.awaits_ranks
        seconds, is_settled = job.interval_ns / SECOND_NS, job.has_ended and is_all_sent
        return Reply(now_ns, seconds, wants_stack, False, report, [], ranks, is_settled=is_settled)
