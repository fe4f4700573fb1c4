"""Keeps the hub's latest report for `status()`, and passes changed findings to `on_finding` callbacks."""

import time
from dataclasses import replace
from datetime import datetime

from collexport.probe.capture.callbacks import finding_thread, on_finding
from collexport.protocol import rank_table
from collexport.protocol.events import JobInfo
from collexport.protocol.wire import Reply
from collexport.report import RankInfo, Report, State, parse_ranks, parse_report, timestamp

# A report that is overdue by this much counts as out of date.
STALE_SECONDS = 10.0


class ReportCache:
    def __init__(self, job: JobInfo) -> None:
        self.report: Report | None = None
        self.etag = "none"  # of `_ranks`
        self._ranks: tuple[RankInfo, ...] = ()
        self._job = job
        self._good_until = 0.0

    def update(self, reply: Reply, next_in_seconds: float) -> None:
        report = parse_report(reply.report)
        if reply.ranks is not None:
            report = replace(report, ranks=self._ranks_of(*reply.ranks))
        before = {finding.id: finding for finding in (self.report.findings if self.report else ())}
        after = {finding.id: finding for finding in report.findings}
        self.report, self._good_until = report, time.monotonic() + next_in_seconds + STALE_SECONDS
        changes = [replace(finding, cleared=True) for id, finding in before.items() if id not in after]
        changes += [finding for id, finding in after.items() if id not in before]
        for finding in changes if on_finding.handles else ():
            finding_thread.post(finding)

    def current(self, problem: str | None) -> Report:
        if problem is not None:
            return self.without_verdict("unknown", problem)
        if self.report is None:
            return self.without_verdict("starting", "waiting for the hub's first report")
        if time.monotonic() > self._good_until:
            return self.without_verdict("unknown", "the hub's latest report is out of date")
        return self.report

    def without_verdict(self, state: State, summary: str) -> Report:
        return Report(
            job=self._job.name,
            run_id=self.report.run_id if self.report else "",
            world_size=self._job.world_size,
            generated_at=timestamp(datetime.now()),
            state=state,
            summary=summary,
        )

    def _ranks_of(self, etag: str, packed: str | None) -> tuple[RankInfo, ...]:
        if packed is not None:
            ranks = []
            for rows in rank_table.unpack(packed):
                ranks += parse_ranks(rows)
                time.sleep(0)  # This releases the GIL.
            self.etag, self._ranks = etag, tuple(ranks)
        return self._ranks
