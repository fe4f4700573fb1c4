"""One run of one job, as the hub knows it: who is heard, up to when the events are whole, how it ended."""

import secrets
from collections import deque
from dataclasses import dataclass, field, replace
from datetime import datetime

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.clocks import ClockOffset
from collexport.analysis.matching import Collective
from collexport.events import MILLISECOND_NS, SECOND_NS, Batch, Farewell, JobInfo, Source
from collexport.hub.job_log import JobLog
from collexport.report import Report, State
from collexport.wire import Reply, Request, clock_id

MIN_INTERVAL_SECONDS = 0.5
MAX_REQUESTS_PER_SECOND = 400
# A rank that is silent for this long beyond its interval no longer counts as reporting.
SILENT_NS = 5 * SECOND_NS
# The analysis waits for a silent rank for longer, since a GC pause silences the very rank that matters.
GIVE_UP_NS = 30 * SECOND_NS
# How long the first rank's events wait for the other ranks' first word.
ROLL_CALL_NS = 10 * SECOND_NS
# An event is stamped a moment before it is queued, so a batch can miss the last of its time.
IN_TRANSIT_NS = 20 * MILLISECOND_NS
MAX_UNPLACED_BATCHES = 8


@dataclass
class _Member:
    source: Source
    heard_ns: int = 0
    batch_ns: int | None = None  # of the latest batch, on the rank's clock
    farewell: Farewell | None = None
    unplaced: deque[Batch] = field(default_factory=lambda: deque(maxlen=MAX_UNPLACED_BATCHES))


class Job:
    def __init__(self, info: JobInfo, now_ns: int) -> None:
        self.info = info
        self.run_id = secrets.token_hex(4)
        self.analyzer = Analyzer(info, self.run_id)
        self.log = JobLog()
        self.outcome: State | None = None
        self.heard_ns = now_ns
        self._began_ns = now_ns
        self._members: dict[int, _Member] = {}
        self._clocks: dict[str, ClockOffset] = {}
        self._own_clock = clock_id()
        self._interval_seconds = max(MIN_INTERVAL_SECONDS, info.world_size / MAX_REQUESTS_PER_SECOND)
        self._speaker = 0
        self._leaving_ns: int | None = None
        self._publish(self.analyzer.report(datetime.now(), reporting=()))

    def knows(self, source: Source) -> bool:
        return source.rank in self._members and self._members[source.rank].source.member == source.member

    def has_room_for(self, source: Source) -> bool:
        return (
            source.rank not in self._members and source.rank < self.info.world_size and self.outcome is None
        )

    def source_of(self, rank: int) -> Source:
        return self._members[rank].source

    def reporting(self, now_ns: int) -> list[int]:
        return self._heard_within(SILENT_NS, now_ns)

    def receive(self, request: Request, now_ns: int) -> Reply:
        batch = request.batch
        member = self._members.setdefault(batch.source.rank, _Member(batch.source))
        member.heard_ns = self.heard_ns = now_ns
        member.farewell = batch.farewell
        if batch.until_ns != member.batch_ns or batch.farewell:  # else it is sent again: our reply was lost
            member.batch_ns = batch.until_ns
            member.unplaced.append(batch)
        if (offset := self._clock_offset(request, now_ns)) is not None:
            while member.unplaced:
                self.analyzer.add(member.unplaced.popleft(), *offset)

        self.log.confirm(request.logged)
        messages = self.log.waiting() if batch.source.rank == self._speaker else []
        if batch.farewell and messages:  # this rank will not be back to confirm them
            self.log.confirm(messages[-1][0])
        return Reply(now_ns, self._interval_seconds, self._report_dict, messages)

    def tick(self, now_ns: int) -> list[Collective]:
        """Analyse what has come and renew the report. Returns the collectives that are now judged."""
        if self.outcome is not None:
            return []
        reporting = self.reporting(now_ns)
        self._speaker = min(reporting, default=0)
        until_ns = self._whole_until_ns(now_ns)
        judged = [] if until_ns is None else self.analyzer.advance(until_ns)
        leaving = [m for m in self._members.values() if m.farewell not in (None, "disabled")]
        if len(leaving) == len(self._members) or (
            not reporting and any(m.farewell == "failed" for m in leaving)
        ):
            return judged + self.end(None)
        # Ranks do not leave at quite the same moment, and that is no news.
        self._leaving_ns = (self._leaving_ns or now_ns) if leaving else None
        if self._leaving_ns is None or now_ns - self._leaving_ns > SILENT_NS:
            self._publish(self.analyzer.report(datetime.now(), reporting))
            self.log.announce(self.report.findings)
        return judged

    def end(self, outcome: State | None) -> list[Collective]:
        """Close the report. It keeps its last findings. With no `outcome`, the ranks' farewells decide."""
        farewells = {member.farewell for member in self._members.values()}
        if "failed" in farewells:
            outcome = "failed"
        elif outcome is None:
            outcome = "stopped" if "stopped" in farewells else "finished"
        self.outcome = outcome
        judged = self.analyzer.advance(self.heard_ns) + self.analyzer.rest()
        findings = self.report.findings
        summary = f"the job has {outcome}" + (f"; until then, {findings[0].summary}" if findings else "")
        latest = self.analyzer.report(datetime.now(), reporting=self._members)
        self._publish(replace(latest, state=outcome, summary=summary, findings=findings))
        return judged

    def restart_analysis(self, error: Exception) -> None:
        self.log.say_once(
            f"internal error in the hub's analysis, which starts afresh: {type(error).__name__}: {error}"
        )
        self.analyzer = Analyzer(self.info, self.run_id)

    def _publish(self, report: Report) -> None:
        self.report = report
        self._report_dict = report.to_dict()

    def _heard_within(self, limit_ns: int, now_ns: int) -> list[int]:
        since_ns = now_ns - limit_ns - int(self._interval_seconds * SECOND_NS)
        return [rank for rank, m in self._members.items() if m.heard_ns >= since_ns and m.farewell is None]

    def _clock_offset(self, request: Request, now_ns: int) -> tuple[int, int] | None:
        name = request.batch.source.clock
        if name == self._own_clock:
            return 0, 0
        clock = self._clocks.setdefault(name, ClockOffset())
        clock.request(request.sent_ns, now_ns)
        if request.echo is not None:
            clock.reply(*request.echo)
        return clock.estimate(now_ns)

    def _whole_until_ns(self, now_ns: int) -> int | None:
        ranks = self.analyzer.ranks
        if len(ranks) < self.info.world_size and now_ns - self._began_ns < ROLL_CALL_NS:
            return None
        awaited = [ranks[rank].until_ns for rank in self._heard_within(GIVE_UP_NS, now_ns) if rank in ranks]
        return min(awaited, default=now_ns) - IN_TRANSIT_NS
