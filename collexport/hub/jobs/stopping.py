"""Decides, once for all nodes, that `collexport run --stop-on` is to end a job."""

from collections.abc import Collection

from collexport.protocol.events import SECOND_NS
from collexport.report import Report

# A dead disk or webhook keeps the job for no longer than this.
EVIDENCE_WAIT_NS = 4 * SECOND_NS


class StopDecision:
    """Once made, it stands even if the finding clears, as it may when the first node acts."""

    def __init__(self) -> None:
        self.reason: str | None = None  # the finding's summary, once the job is to end
        self._since_ns: int | None = None  # since when there has been such a finding

    def consider(self, report: Report, kinds: Collection[str], is_evidence_safe: bool, now_ns: int) -> None:
        """A hang may yet end if one of its missing ranks works, or cannot be seen."""
        findings = () if report.state in ("finished", "stopped") else report.findings
        found = next((f for f in findings if f.kind in kinds and not f.evidence.get("may_end")), None)
        if self.reason is not None or not any(kinds):
            return
        self._since_ns = (self._since_ns or now_ns) if found else None
        if found and self._since_ns and (is_evidence_safe or now_ns - self._since_ns > EVIDENCE_WAIT_NS):
            self.reason = found.summary
