"""Analyses another tool's trace of a job. All events are known at once, and no rank can be asked."""

from collections.abc import Iterable, Sequence

from collexport.analysis.counters import Counters
from collexport.analysis.failures.offline_hangs import HangVerdict
from collexport.analysis.lost_time_history import COLUMNS, LostTimeHistory
from collexport.analysis.state import Evidence, decide
from collexport.analysis.stragglers.detector import StragglerDetector, StragglerVerdict
from collexport.protocol.events import SECOND_NS, Batch, JobInfo
from collexport.report import Finding, RankInfo, Report

# The suspects for a what-if are chosen this many times. Each time goes through all delays so far.
SUSPECT_CHOICES = 24


def find_stragglers(
    job: JobInfo,
    rounds: Iterable[Sequence[Batch]],
    uncertainty_ns: int,
    now: str,
    lost_time: LostTimeHistory | None,
) -> StragglerVerdict:
    """Finds the stragglers. The job's window must hold all rounds, whose batches each end at one time."""
    detector, chosen_ns = StragglerDetector(job, Counters().label, is_offline=True), 0
    if lost_time is not None:
        lost_time.column_ns = int(job.window_seconds * SECOND_NS / COLUMNS) + 1
    for batches in rounds:
        for batch in batches:
            detector.add(batch, 0, uncertainty_ns)
        collectives = detector.advance(until_ns := batches[0].until_ns)
        if lost_time is not None:
            lost_time.add_delays(detector, collectives, until_ns)
        if (
            until_ns - chosen_ns > job.window_seconds * SECOND_NS / SUSPECT_CHOICES
            and detector.update_suspects()
        ):
            chosen_ns = until_ns
    return detector.verdict(lambda time_ns: now)


def report(
    job: JobInfo, now: str, ranks: Sequence[RankInfo], slow: StragglerVerdict | None, stuck: HangVerdict
) -> Report:
    """`slow` is None if the trace has no times to go by."""
    findings: tuple[Finding, ...] = stuck.findings + (slow.findings if slow else ())
    absent = f"only {len(ranks)} of {job.world_size} ranks left a trace" * (len(ranks) < job.world_size)
    # An input without times cannot show every hang either: gloo's dumps lack sends and receives.
    untimed = "no rank waits in a call that this input shows; it says nothing of the job's pace"
    pace = slow or StragglerVerdict(missing=untimed)
    evidence = Evidence(
        findings=findings,
        lost_fraction=pace.lost_fraction,
        min_lost_fraction=job.min_lost_fraction,
        stopped=("hung", findings[0].summary) if stuck.is_stuck else None,
        missing=stuck.doubt or absent or pace.missing or pace.idle,
        too_early=pace.too_early and "the trace has too few steps for a verdict",
        blind_spot=pace.blind_spot,
    )
    state, summary = decide(evidence, previous="healthy")  # so it cannot be starting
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
