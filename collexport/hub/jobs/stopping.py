"""Decides, once for all nodes, that `collexport run --stop-on` is to end a job."""

from collections.abc import Collection

from collexport.protocol.events import SECOND_NS
from collexport.report import Finding, Report

# A dead disk or webhook keeps the job for no longer than this.
EVIDENCE_WAIT_NS = 4 * SECOND_NS


class StopDecision:
    """It stands even if the finding clears, as it may when the first node acts."""

    def __init__(self) -> None:
        self.reason: str | None = None  # the finding's summary, once the job is to end
        self._found: tuple[Finding, int] | None = None  # and since when

    def consider(self, report: Report, kinds: Collection[str], is_evidence_safe: bool, now_ns: int) -> None:
        if self._found is None and report.state not in ("finished", "stopped"):
            found = (f for f in report.findings if f.kind in kinds and not f.evidence.get("working"))
            self._found = next(((finding, now_ns) for finding in found), None)
        if self._found and (is_evidence_safe or now_ns - self._found[1] > EVIDENCE_WAIT_NS):
            self.reason = self._found[0].summary
