"""Holds what readers get of a job. It is made after each tick and never changed, so no reader has to wait."""

import json
from dataclasses import dataclass, replace

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.snapshot import Snapshot
from collexport.analysis.timeline.view import TimelineView
from collexport.export.metrics import JobCounts, counts_of
from collexport.protocol import rank_table
from collexport.report import Report

MAX_RANKS_ENCODED_ON_REQUEST = 1024


@dataclass(frozen=True)
class Published:
    report: Report
    counts: JobCounts
    history: LostTimeHistory | None
    timeline: TimelineView
    encoded_ranks: bytes | None  # of a long table, which changes more seldom than it is read

    @classmethod
    def of(cls, snapshot: Snapshot, timeline: TimelineView, previous: "Published | None") -> "Published":
        report, history, encoded = snapshot.report, snapshot.lost_time and snapshot.lost_time.copy(), None
        if previous and previous.report.ranks is report.ranks:
            encoded = previous.encoded_ranks
        elif len(report.ranks) > MAX_RANKS_ENCODED_ON_REQUEST:
            encoded = rank_table.to_json(report.ranks)
        return cls(report, counts_of(snapshot), history, timeline, encoded)

    def status(self) -> bytes:
        """Returns the report as JSON."""
        head = replace(self.report, ranks=()).to_dict()
        del head["ranks"]
        text = json.dumps(head, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        return b'%b,"ranks":%b}' % (text[:-1], self.encoded_ranks or rank_table.to_json(self.report.ranks))
