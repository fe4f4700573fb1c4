"""Holds what readers get of a job. It is made after each tick and never changed, so no reader has to wait."""

import json
from dataclasses import dataclass, replace

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.snapshot import Snapshot
from collexport.export.metrics import JobCounts, counts_of
from collexport.report import RankInfo, Report

# Encoding holds the GIL, so a long table is encoded in pieces.
ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Published:
    report: Report
    counts: JobCounts
    history: LostTimeHistory | None
    encoded_ranks: bytes | None  # of a long table, which changes more seldom than it is read

    @classmethod
    def of(cls, snapshot: Snapshot, previous: "Published | None") -> "Published":
        report, encoded = snapshot.report, None
        if previous and previous.report.ranks is report.ranks:
            encoded = previous.encoded_ranks
        elif len(report.ranks) > ROWS_AT_ONCE:
            encoded = _encode_ranks(report.ranks)
        return cls(report, counts_of(snapshot), snapshot.lost_time and snapshot.lost_time.copy(), encoded)

    def status(self) -> bytes:
        """Returns the report as JSON."""
        head = replace(self.report, ranks=()).to_dict()
        del head["ranks"]
        ranks = self.encoded_ranks or _encode_ranks(self.report.ranks)
        return b"".join([_encode(head)[:-1], b',"ranks":[', ranks, b"]}"])


def _encode_ranks(ranks: tuple[RankInfo, ...]) -> bytes:
    pieces = (ranks[first : first + ROWS_AT_ONCE] for first in range(0, len(ranks), ROWS_AT_ONCE))
    return b",".join(_encode(list(map(vars, piece)))[1:-1] for piece in pieces)


def _encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
