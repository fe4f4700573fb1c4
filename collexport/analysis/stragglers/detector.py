"""The verdict on a job's pace: batches in; stragglers, or the reason why none could be seen, out."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from collexport.analysis.inputs import SampledEvents
from collexport.analysis.stragglers.attribution.baseline import Peers
from collexport.analysis.stragglers.attribution.delays import AttributedDelay, DelayAttribution
from collexport.analysis.stragglers.attribution.pipeline_stages import Stages
from collexport.analysis.stragglers.attribution.what_if import Cure, Scenario, WhatIf
from collexport.analysis.stragglers.detection.debounce import Findings
from collexport.analysis.stragglers.detection.delay_history import DelayHistory
from collexport.analysis.stragglers.detection.delay_stats import REMEMBERED_WINDOWS, Window
from collexport.analysis.stragglers.detection.messages import MessageContext
from collexport.analysis.stragglers.detection.rules import StragglerRules
from collexport.analysis.stragglers.detection.window_stats import WindowStats, inquire
from collexport.analysis.stragglers.focus import Focus
from collexport.analysis.stragglers.graph.critical_path import CriticalPath, FinalizedPath
from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.gpu_overlap import HiddenPauses, MaskedWork
from collexport.analysis.stragglers.graph.ingest import RankIngest
from collexport.analysis.stragglers.graph.matching import Collective, Matcher
from collexport.analysis.stragglers.graph.steps import STEPS_IN_WINDOW
from collexport.protocol.events import SECOND_NS, Batch, JobInfo
from collexport.report import Cause, Finding, State

# There is no verdict until the job has been watched for this long, or for a quarter of a window.
WARM_UP_NS = 3 * SECOND_NS
# A job is called healthy only if this much of its critical path could be compared between ranks.
MIN_JUDGED_SHARE = 0.5
# How long after the path has passed a collective its missing calls may still come.
UNMATCHED_NS = 30 * SECOND_NS
MAX_UNEXPORTED = 100_000
# In hindsight there is no hurry, and a job's first steps may be this long.
LONG_STEP_SECONDS = 120
# Comparing pipeline stages takes this many times as long as settling the path.
PIPELINE_SLICES = 3


@dataclass(frozen=True)
class StragglerVerdict:
    findings: tuple[Finding, ...]
    state: State
    summary: str
    lost_fraction: float


class StragglerDetector:
    def __init__(self, job: JobInfo, label: Callable[[str], str], in_hindsight: bool = False) -> None:
        """`label` gives the name under which a group is reported."""
        self._label = label
        self.job = job
        self._in_hindsight = in_hindsight
        self.ranks: dict[int, RankIngest] = {}
        self.caused_delay_ns: Counter[tuple[int, str]] = Counter()  # by rank and cause
        self.watched: set[int] = set()  # the ranks that should be sampled densely
        self._suspects: list[int] = []
        self._matcher = Matcher(job.world_size)
        self._path = CriticalPath(
            int(min(LONG_STEP_SECONDS, job.window_seconds / 3) * SECOND_NS * in_hindsight)
        )
        self._ledger = DelayHistory()
        self._excuses = ExpectedWaits()
        self._stages = Stages()
        self._masked_work = MaskedWork()
        self._hidden_pauses = HiddenPauses()
        self._replays: dict[Scenario, WhatIf] = {Cure.LEVEL: WhatIf(Cure.LEVEL)}
        self._findings = Findings()
        self._causes: dict[int, Cause] = {}  # of the standing findings, by rank
        self._completed: deque[Collective] = deque(maxlen=MAX_UNEXPORTED)
        self._began_ns: int | None = None
        self._until_ns = 0
        self._is_resuming = False  # after a skip
        self._drops_ns: dict[int, int] = {}  # when each rank last said that it had dropped events

    @property
    def window_ns(self) -> int:
        return max(int(self.job.window_seconds * SECOND_NS), STEPS_IN_WINDOW * self._path.step_ns)

    def waited_ns(self) -> dict[int, int]:
        """Returns how long each rank has waited for others to arrive."""
        return {rank: ingest.timeline.waited_ns for rank, ingest in self.ranks.items()}

    def add(self, batch: Batch, offset_ns: int, uncertainty_ns: int) -> None:
        rank = batch.source.rank
        if rank not in self.ranks:
            self.ranks[rank] = RankIngest(batch, self._matcher, self._path, self._label, self._excuses)
        self._completed.extend(self.ranks[rank].add(batch, offset_ns, uncertainty_ns))
        if (dropped_at_ns := self.ranks[rank].dropped_at_ns) is not None:
            self._drops_ns[rank] = dropped_at_ns
        self._ledger.note_scheduling(batch, batch.until_ns + offset_ns)

    def read(self, excerpt: SampledEvents) -> None:
        self._path.followed = [rank for rank in excerpt.followed if rank in self.ranks]
        for rank, continues, events in excerpt.runs:
            if rank in self.ranks:
                self._completed.extend(self.ranks[rank].read(continues, events))

    def skip(self, until_ns: int) -> None:
        self._postpone(until_ns - (self._path.settled_ns or until_ns))
        self._is_resuming = True
        self._path.skip(until_ns)
        self._stages.break_off()
        for intake in self.ranks.values():
            intake.break_off()

    def focus(self) -> Focus:
        path = self._path
        slice_ns = path.patience_ns * (PIPELINE_SLICES if path.pipelines.stages else 1)
        return Focus(self._suspects, self.watched, path.settled_ns or 0, path.patience_ns, slice_ns)

    def advance(self, until_ns: int) -> list[Collective]:
        """Analyse up to a time before which nothing more will come. Returns the collectives now judged."""
        self._until_ns = max(self._until_ns, until_ns)
        since_ns = self._path.settled_ns
        for part in self._path.advance(self._until_ns):
            if part.path and self._is_resuming:  # its peers' stretches may have ended before the slice
                self._postpone(part.path[0].end_ns - (since_ns or part.path[0].end_ns))
                self._is_resuming = False
            elif part.path:
                self._analyse(part, since_ns)
        self._ledger.forget(
            self._until_ns - self.window_ns, self._until_ns - REMEMBERED_WINDOWS * self.window_ns
        )
        self._matcher.forget((self._path.settled_ns or 0) - UNMATCHED_NS - self._path.patience_ns)

        judged = []
        while self._completed and self._is_judged(self._completed[0]):
            if (collective := self._completed.popleft()).plausible:
                judged.append(collective)
        return judged

    def rest(self) -> list[Collective]:
        """The collectives that remain when the job has ended."""
        rest, self._completed = self._completed, deque(maxlen=MAX_UNEXPORTED)
        return [collective for collective in rest if collective.plausible]

    def verdict(self, now: str, ranks_reporting: int) -> StragglerVerdict:
        """As of the latest `advance`."""
        if (books := self._books()) is None:
            return StragglerVerdict((), *self._state(None, 0.0, ranks_reporting), 0.0)
        judge = StragglerRules(books, self._findings.standing)
        suspicions = judge.suspicions()
        ranks = self.ranks if suspicions else {}
        late = {rank: s.diagnosis.cause for s in suspicions if s.kind == "straggler" for rank in s.ranks}
        scene = MessageContext(
            {r: i.latest for r, i in ranks.items()}, {r: i.pace() for r, i in ranks.items()}, late
        )
        findings = self._findings.update(suspicions, scene, now)
        lost_fraction = round(min(1.0, judge.lost_fraction(suspicions)), 4)

        self._inquire(books)
        self._causes = {
            r: s.diagnosis.cause for s in suspicions if s.diagnosis.cause != "gc" for r in s.involved
        }
        if findings:
            return StragglerVerdict(findings, "degraded", findings[0].summary, lost_fraction)
        state, summary = self._state(books.window, lost_fraction, ranks_reporting)
        if state == "healthy" and (doubt := judge.doubt(suspicions)):
            state, summary = "unknown", doubt
        return StragglerVerdict((), state, summary, lost_fraction)

    def inquire(self) -> bool:
        """Choose what to look into, as each verdict does. False if it is too early."""
        if (books := self._books()) is not None:
            self._inquire(books)
        return books is not None

    def _postpone(self, by_ns: int) -> None:
        """Move all that is known on, as if the time that was not analysed had not passed."""
        by_ns = max(0, by_ns)
        self._began_ns = self._began_ns and self._began_ns + by_ns
        self._ledger.postpone(by_ns)
        for replay in self._replays.values():
            replay.postpone(by_ns)

    def _inquire(self, books: WindowStats) -> None:
        inquiry = inquire(books)
        self.watched, self._suspects = inquiry.watched, inquiry.suspects
        self._replays = {s: self._replays.get(s) or WhatIf(s) for s in inquiry.scenarios}

    def _books(self) -> WindowStats | None:
        window, settled_ns = self._window(), self._path.settled_ns
        if window is None or settled_ns is None:
            return None
        everybody = {*((rank,) for rank in self.ranks), *self._path.pipelines.ranks_by_stage().values()}
        return WindowStats(self._ledger, sorted(everybody), self._replays, window, settled_ns)

    def _analyse(self, part: FinalizedPath, since_ns: int | None) -> None:
        last, window_ns, pipelines = part.path[0], self.window_ns, self._path.pipelines
        self._began_ns = self._began_ns or part.path[-1].begin_ns
        self._masked_work.restore(part.stretches)
        self._hidden_pauses.discount(part.stretches)
        peers = Peers(part.timelines, self._excuses)
        for stretch in part.stretches:
            peers.compare(stretch)
        # The first rank of each stage stands for it, so it should be one whose calls are all there.
        whole = self._path.followed or [rank for rank in pipelines.stages if rank not in self._drops_ns]
        stages = {rank: pipelines.stages[rank] for rank in whole if rank in pipelines.stages}
        self._stages.compare(part.stretches, stages | pipelines.stages, self._path.step_ns)
        excess = DelayAttribution(part.stretches, peers, pipelines.ranks_by_stage())
        charges = [charge for charge in excess.charges(part.path) if charge.gc_ns or charge.other_ns]
        _mark_late_collectives(part, charges)

        untraced_ns = max(0, part.path[-1].end_ns - since_ns) if part.path[-1].opens and since_ns else 0
        self._ledger.note_path(last, excess.judged_ns, excess.unjudged_ns + untraced_ns)
        if self._has_drops(part.path[-1].end_ns - self._path.patience_ns):
            self._ledger.note_gap(last.end_ns, excess.missed_ns)
        for charge in reversed(charges):
            rank = charge.stretch.rank
            self._ledger.book(charge, window_ns)
            self.caused_delay_ns[rank, "gc"] += charge.gc_ns
            self.caused_delay_ns[rank, self._causes.get(rank, "unknown")] += charge.other_ns
        slowdowns = [(s, s.slowdown) for s in reversed(excess.seen) if s.slowdown and s.slowdown.excess_ns]
        for stretch, slowdown in slowdowns:
            self._ledger.book_slowdown(stretch, slowdown, window_ns)

        for scenario, replay in self._replays.items():
            excess_ns = sum(c.gc_ns + c.other_ns for c in charges if _is_cured(c, scenario))
            if scenario is Cure.LINKS:
                excess_ns = sum(slowdown.excess_ns for _, slowdown in slowdowns)
            replay.play(part, excess_ns)
            replay.forget(last.end_ns - self._path.patience_ns, last.end_ns - window_ns)
        self._excuses.forget(last.end_ns - self._path.patience_ns)

    def _is_judged(self, collective: Collective) -> bool:
        age_ns = (self._path.settled_ns or 0) - collective.last_arrival.start_ns
        return age_ns > self._path.patience_ns or (
            age_ns >= 0 and all(c.over for c in collective.calls.values())
        )

    def _has_drops(self, since_ns: int) -> bool:
        return any(time_ns > since_ns for time_ns in self._drops_ns.values())

    def _window(self) -> Window | None:
        length_ns, settled_ns = self.window_ns, self._path.settled_ns
        if self._began_ns is None or settled_ns is None:
            return None
        observed_ns = settled_ns - max(self._began_ns, self._until_ns - length_ns)
        if observed_ns < min(WARM_UP_NS, length_ns // 4):
            return None
        since_ns = self._until_ns - length_ns
        return Window(
            self._until_ns, length_ns, since_ns, observed_ns, self.job.min_lost_fraction, self._in_hindsight
        )

    def _state(self, window: Window | None, lost_fraction: float, reporting: int) -> tuple[State, str]:
        """With no finding, a job is healthy only if a straggler would have shown."""
        size, settled_ns = self.job.world_size, self._path.settled_ns
        idle_ns = 0 if settled_ns is None else self._until_ns - settled_ns
        if self._has_drops(self._until_ns - self.window_ns):
            return (
                "unknown",
                "events were dropped, so a straggler could go unseen: raise COLLEXPORT_QUEUE_SIZE",
            )
        if self._until_ns and reporting < size:
            return "unknown", f"only {reporting} of {size} ranks report"
        if idle_ns > 2 * self._path.patience_ns:
            return "unknown", f"the ranks have finished no collective together for {idle_ns // SECOND_NS} s"
        if window is None:
            return "starting", "too few collectives for a verdict yet"
        if lost_fraction > window.min_lost_fraction and window.is_young:
            return "starting", "some ranks were late; it is too early to say whether that repeats"
        if any(intake.latest.device and intake.latest.device.has_graphs for intake in self.ranks.values()):
            return (
                "unknown",
                "no straggler was seen, but a slow GPU inside a CUDA graph could go unseen: "
                "set COLLEXPORT_TIMING=device",
            )
        if self._ledger.judged_share() >= MIN_JUDGED_SHARE:
            # That replicas agree says nothing of their stage.
            if self._path.pipelines.stages and self._stages.compared_ns < WARM_UP_NS:
                state: State = "starting" if window.is_young else "unknown"
                return state, "the pipeline's stages have not been compared for long enough"
            return "healthy", "no rank holds this job up"
        if any(intake.on_accelerator for intake in self.ranks.values()):
            return "unknown", "stragglers cannot be seen, as the calls on GPUs are not timed there"
        return (
            "unknown",
            "no straggler was seen, but most of the ranks' calls cannot be compared with each other",
        )


def _is_cured(charge: AttributedDelay, scenario: Scenario) -> bool:
    if isinstance(scenario, frozenset):
        return scenario.issuperset(charge.culprit)
    return scenario in (Cure.LEVEL, Cure.FAST) or (scenario is Cure.BALANCE and charge.of_stage)


def _mark_late_collectives(part: FinalizedPath, charges: list[AttributedDelay]) -> None:
    """Note each delay on the collective that it made late, for the traces."""
    late_for, of_stretch = None, defaultdict(list)
    for charge in charges:
        of_stretch[charge.stretch].append(charge)
    for stretch in part.path:
        if not stretch.is_wait:
            late_for = stretch.call.collective
        for charge in of_stretch[stretch]:
            if late_for is not None and stretch.rank in late_for.calls:
                late_for.delay_ns += charge.gc_ns + charge.other_ns
                late_for.late_rank = stretch.rank
                late_for.pauses += tuple(charge.pauses)
