"""Caches the report as ranks get it, so that it is converted once, however many ranks ask."""

from dataclasses import replace
from typing import Any

from collexport.protocol import rank_table
from collexport.protocol.events import SECOND_NS
from collexport.report import Report

# How old the counts in a large job's rank table may get. A rank that joins renews it sooner.
MAX_TABLE_AGE_NS = 60 * SECOND_NS
# A longer table would enlarge each training process by megabytes, so its ranks do without.
MAX_TABLE_RANKS = 4096


class ReplyCache:
    def __init__(self) -> None:
        self._etag = self._packed = ""
        self._report: Report | None = None
        self._as_dict: dict[str, Any] = {}

    def for_rank(
        self, report: Report, known_etag: str, now_ns: int
    ) -> tuple[dict[str, Any], tuple[str, str | None] | None]:
        """Return the `report` and the `ranks` of a Reply."""
        is_small = len(report.ranks) <= rank_table.MAX_INLINE_RANKS
        if report is not self._report:
            self._report = report
            self._as_dict = (report if is_small else replace(report, ranks=())).to_dict()
        if is_small or report.world_size > MAX_TABLE_RANKS:
            return self._as_dict, None
        etag = f"{report.run_id}-{len(report.ranks)}-{now_ns // MAX_TABLE_AGE_NS}"
        if etag != self._etag:
            self._etag, self._packed = etag, rank_table.pack(report.ranks)
        return self._as_dict, (etag, None if known_etag == etag else self._packed)
