"""The analysis of a job of which another tool has left a trace: all is known at once, and nobody answers."""

from collections.abc import Iterable, Sequence

from collexport.analysis.cost_history import COLUMNS, CostHistory
from collexport.analysis.counters import Counters
from collexport.analysis.failures import offline_hangs
from collexport.analysis.stragglers import detector
from collexport.protocol.events import SECOND_NS, Batch, JobInfo
from collexport.report import Finding, RankInfo, Report, State

# So often, we look whose cure is worth replaying. Each look goes through all that has been charged.
INQUIRIES = 24


def pace_of(
    job: JobInfo,
    rounds: Iterable[Sequence[Batch]],
    uncertainty_ns: int,
    now: str,
    chronicle: CostHistory | None,
) -> detector.StragglerVerdict:
    """The job's window must hold all rounds. The batches of one round end at the same time."""
    judged, inquired_ns = detector.StragglerDetector(job, Counters().label, is_offline=True), 0
    if chronicle is not None:
        chronicle.column_ns = int(job.window_seconds * SECOND_NS / COLUMNS) + 1
    for batches in rounds:
        for batch in batches:
            judged.add(batch, 0, uncertainty_ns)
        collectives = judged.advance(until_ns := batches[0].until_ns)
        if chronicle is not None:
            chronicle.note_pace(judged, collectives, until_ns)
        if until_ns - inquired_ns > job.window_seconds * SECOND_NS / INQUIRIES and judged.update_suspects():
            inquired_ns = until_ns
    return judged.verdict(now, len(judged.ranks))


def report(
    job: JobInfo,
    now: str,
    ranks: Sequence[RankInfo],
    slow: detector.StragglerVerdict | None,
    stuck: offline_hangs.Standstill,
) -> Report:
    """`slow` is None if the trace has no times to go by."""
    findings: tuple[Finding, ...] = stuck.findings + (slow.findings if slow else ())
    state: State = "hung" if stuck.is_stuck else "degraded"
    if findings:
        summary = findings[0].summary
    elif stuck.doubt or len(ranks) < job.world_size:
        state, summary = "unknown", stuck.doubt or f"only {len(ranks)} of {job.world_size} ranks left a trace"
    elif slow is None:
        state, summary = "healthy", "no rank waits for another; this input says nothing of the job's pace"
    elif slow.state == "starting":
        state, summary = "unknown", "the trace has too few steps for a verdict"
    else:
        state, summary = slow.state, slow.summary
    return Report(
        job=job.name,
        generated_at=now,
        state=state,
        summary=summary,
        world_size=job.world_size,
        ranks_reporting=len(ranks),
        window_seconds=round(job.window_seconds, 3) if slow else 0.0,
        lost_fraction=slow.lost_fraction if slow else 0.0,
        findings=findings,
        ranks=tuple(ranks),
    )
