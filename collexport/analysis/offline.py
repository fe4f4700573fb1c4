"""Analyses another tool's trace of a job. All events are known at once, and no rank can be asked."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from collexport.analysis import short_runs, thresholds
from collexport.analysis.counters import GroupLabels
from collexport.analysis.failures.offline_hangs import HangVerdict
from collexport.analysis.lost_time_history import COLUMNS, LostTimeHistory
from collexport.analysis.rank_names import MAX_VALUES
from collexport.analysis.state import Evidence, decide
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.steps.detector import PaceVerdict
from collexport.analysis.stragglers.attribution.root_cause import WASTE
from collexport.analysis.stragglers.detector import StragglerDetector, StragglerVerdict
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.protocol.events import SECOND_NS, Batch, JobInfo, Operation
from collexport.report import Finding, GroupTraffic, RankInfo, Report, Steps

# The suspects for a what-if are chosen this many times. Each time goes through all delays so far.
SUSPECT_CHOICES = 24
_UNPROVEN = "some ranks were late, but the traces do not prove that any of them holds the job up"


class Observers(NamedTuple):
    """These are filled in while an input is analysed, for the page and for the timeline."""

    lost_time: LostTimeHistory | None = None
    timeline: TimelineBuffer | None = None


@dataclass(frozen=True)
class Pace:
    """The verdict on a job's speed. `late` also has the findings that concern all ranks."""

    late: StragglerVerdict
    steps: Steps | None = None
    traffic: tuple[GroupTraffic, ...] = ()
    notes: tuple[str, ...] = ()


class PaceAnalysis:
    """The job's window must hold all its batches.

    A profile has all of each rank's time from its first call to its last, with its steps and their work.
    """

    def __init__(self, job: JobInfo, observers: Observers, is_profile: bool) -> None:
        self._job, self._lost_time, self._is_profile = job, observers.lost_time, is_profile
        self._detector = StragglerDetector(job, GroupLabels(), is_offline=True)
        self._steps = StepAnalysis(job, self._detector)
        self._last_arrivals = Counter[int]()
        self._has_messages = False
        if observers.timeline is not None:
            observers.timeline.attach(self._detector, self._steps)
        if self._lost_time is not None:
            self._lost_time.column_ns = int(job.window_seconds * SECOND_NS / COLUMNS) + 1

    def add_all(self, rounds: Iterable[Sequence[Batch]], uncertainty_ns: int) -> None:
        """The batches of a round end at one time."""
        detector, chosen_ns = self._detector, 0
        for batches in rounds:
            for batch in batches:
                detector.add(batch, 0, uncertainty_ns)
                self._steps.add(batch, 0)
            if self._is_profile:
                self._steps.history.close_period()
            self._add_analysed(detector.advance(batches[0].until_ns))
            is_due = detector.until_ns - chosen_ns > self._job.window_seconds * SECOND_NS / SUSPECT_CHOICES
            if is_due and detector.update_suspects():
                chosen_ns = detector.until_ns
        if self._is_profile:
            self._add_analysed(detector.advance(detector.until_ns, is_last=True) + detector.flush())

    def verdict(self, now: str, blind_spot: str) -> Pace:
        """`blind_spot` tells of work that the input does not show, such as that of untraced ranks."""
        steps, traffic = self._steps.summary(has_ended=True)
        late = self._detector.verdict(lambda time_ns: now)
        # A table's steps are only inferred from its calls, which is too little for a finding on them.
        of_all = self._steps.verdict(late, lambda time_ns: now) if self._is_profile else PaceVerdict()
        findings, notes = [*late.findings, *of_all.findings], list[str]()
        doubt = _UNPROVEN if findings else late.blind_spot or of_all.doubt or blind_spot  # if none is kept
        late = replace(late, blind_spot=doubt)
        late = replace(late, too_early=late.too_early and "the trace has too few steps for a verdict")
        if self._is_profile and steps:
            steps = replace(steps, count=self._count_steps(steps))
            findings, notes = self._with_short_run(findings, steps.count, now), self._describe_basis(steps)
            # The detector may count fewer steps than there were. Pipeline stages need a time of their own.
            if steps.count > thresholds.MIN_REPEATS and not self._has_messages:
                late = replace(late, too_early="")
        if self._is_profile and blind_spot:
            # Unseen work that ends after the last arrival passes for a transfer, and could hide the delay.
            hidden = steps.shares["communication"] if steps else 1
            findings = [each for each in findings if not each.ranks or each.lost_fraction > hidden]
        findings.sort(key=lambda finding: -finding.lost_fraction)
        lost_fraction = max([late.lost_fraction, *(finding.lost_fraction for finding in findings)])
        numbered = tuple(replace(each, id=f"{each.kind}-{number}") for number, each in enumerate(findings, 1))
        return Pace(
            replace(late, findings=numbered, lost_fraction=lost_fraction), steps, traffic, tuple(notes)
        )

    def _add_analysed(self, collectives: Sequence[Collective]) -> None:
        self._steps.advance(collectives)
        if self._lost_time is not None:
            self._lost_time.add_delays(self._detector, collectives, self._detector.until_ns)
        self._has_messages |= any(each.operation is Operation.SEND for each in collectives)
        met = (
            each for each in collectives if len(each.members) > 1 and each.operation is not Operation.OTHER
        )
        self._last_arrivals.update(each.last_arrival.rank for each in met)

    def _count_steps(self, steps: Steps) -> int:
        """Steps that only the rhythm of the calls shows are counted from the third on."""
        if self._steps.counting_rank is None and steps.seconds:
            return round(self._job.window_seconds / steps.seconds)
        return sum(period.sums.steps for period in self._steps.history.periods)

    def _with_short_run(self, findings: list[Finding], steps: int, now: str) -> list[Finding]:
        if steps <= short_runs.MAX_STEPS:
            found = short_runs.find_stragglers(self._detector, steps, now)
            named = {rank for finding in found for rank in finding.ranks}
            # In so few steps, a busy machine's jitter looks like ranks that are late in turn.
            sure = (each for each in findings if each.kind == "straggler" or each.cause in WASTE)
            findings = found + [finding for finding in sure if named.isdisjoint(finding.ranks)]
        known = {finding.cause for finding in findings if finding.kind == "bottleneck"}
        bottlenecks = short_runs.find_bottlenecks(self._job, self._steps.history.periods, now)
        return findings + [finding for finding in bottlenecks if finding.cause not in known]

    def _describe_basis(self, steps: Steps) -> list[str]:
        if steps.count > short_runs.MAX_STEPS:
            return []
        if steps.count < short_runs.MIN_STEPS:
            notes = ["The traces hold one step, which proves no straggler. Trace four or more."]
        else:
            notes = [f"The traces hold {steps.count} steps, so they cannot show what happens more rarely."]
        last = ", ".join(f"rank {rank} at {n}" for rank, n in self._last_arrivals.most_common(MAX_VALUES))
        return notes + [
            f"Of {self._last_arrivals.total()} collectives, the last to arrive was {last}."
        ] * bool(last)


def report(
    job: JobInfo, now: str, ranks: Sequence[RankInfo], pace: Pace | None, stuck: HangVerdict
) -> Report:
    """`pace` is None if the input has no times to go by."""
    # An input without times cannot show every hang either: gloo's dumps lack sends and receives.
    untimed = "no rank waits in a call that this input shows; it says nothing of the job's pace"
    known = pace or Pace(StragglerVerdict(missing=untimed))
    late, findings = known.late, stuck.findings + known.late.findings
    evidence = Evidence(
        findings=findings,
        lost_fraction=late.lost_fraction,
        min_lost_fraction=job.min_lost_fraction,
        stopped=stuck.state and (stuck.state, stuck.findings[0].summary if stuck.findings else stuck.doubt),
        missing=stuck.doubt or describe_absent(len(ranks), job.world_size) or late.missing or late.idle,
        too_early=late.too_early,
        blind_spot=late.blind_spot,
    )
    state, summary = decide(evidence, previous="healthy")  # so it cannot be starting
    return Report(
        job=job.name,
        generated_at=now,
        state=state,
        summary=summary,
        world_size=job.world_size,
        ranks_reporting=len(ranks),
        window_seconds=round(job.window_seconds, 3) if pace else 0.0,
        lost_fraction=late.lost_fraction,
        findings=findings,
        ranks=tuple(ranks),
        notes=(*stuck.notes, *known.notes),
        steps=known.steps,
        traffic=known.traffic,
    )


def describe_absent(traced: int, size: int) -> str:
    return f"only {traced} of {size} ranks left a trace" * (traced < size)
