"""The report as ranks get it. Each form is made once, however many ranks ask."""

from dataclasses import replace
from typing import Any

from collexport.protocol import rank_table
from collexport.protocol.events import SECOND_NS
from collexport.report import Report

# How old the counts in a large job's table may get. A rank that joins renews it sooner.
EDITION_NS = 60 * SECOND_NS


class Copies:
    def __init__(self) -> None:
        self._edition = self._packed = ""
        self._report: Report | None = None
        self._forms: dict[bool, dict[str, Any]] = {}

    def for_rank(
        self, report: Report, has: str | None, now_ns: int
    ) -> tuple[dict[str, Any], tuple[str, str | None] | None]:
        """The `report` and the `ranks` of a Reply."""
        if report is not self._report:
            self._report, self._forms = report, {}
        is_whole = has is None or len(report.ranks) <= rank_table.ROWS_AT_ONCE
        if is_whole not in self._forms:
            self._forms[is_whole] = (report if is_whole else replace(report, ranks=())).to_dict()
        if is_whole:
            return self._forms[is_whole], None
        edition = f"{report.run_id}-{len(report.ranks)}-{now_ns // EDITION_NS}"
        if edition != self._edition:
            self._edition, self._packed = edition, rank_table.pack(report.ranks)
        return self._forms[is_whole], (edition, None if has == edition else self._packed)
