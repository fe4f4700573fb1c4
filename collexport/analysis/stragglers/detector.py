"""Takes the ranks' batches, and reports stragglers or why none could be seen."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from collexport.analysis import thresholds
from collexport.analysis.inputs import EventRange, SampledEvents
from collexport.analysis.stragglers.attribution.baseline import PeerComparison
from collexport.analysis.stragglers.attribution.delays import AttributedDelay, DelayAttribution
from collexport.analysis.stragglers.attribution.hidden_work import HiddenWork
from collexport.analysis.stragglers.attribution.pipeline_stages import MIN_PERIOD_NS, StageComparison
from collexport.analysis.stragglers.attribution.prefetching import LoaderLoad
from collexport.analysis.stragglers.attribution.slow_majority import SlowMajority
from collexport.analysis.stragglers.attribution.wait_shares import WaitShares
from collexport.analysis.stragglers.attribution.what_if import Scenario, ScenarioOrRanks, WhatIf
from collexport.analysis.stragglers.detection.blind_spots import find_blind_spot
from collexport.analysis.stragglers.detection.debounce import Debouncer
from collexport.analysis.stragglers.detection.delay_history import DelayHistory, bucket_ns
from collexport.analysis.stragglers.detection.delay_stats import Window
from collexport.analysis.stragglers.detection.messages import MessageContext
from collexport.analysis.stragglers.detection.rules import StragglerRules
from collexport.analysis.stragglers.detection.suspects import choose_suspects
from collexport.analysis.stragglers.detection.window_stats import WindowStats
from collexport.analysis.stragglers.focus import Focus, LateRanks
from collexport.analysis.stragglers.graph.critical_path import CriticalPath, FinalizedPath
from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.gpu_overlap import HiddenPauses, MaskedWork
from collexport.analysis.stragglers.graph.ingest import RankIngest
from collexport.analysis.stragglers.graph.matching import Collective, Matcher
from collexport.analysis.stragglers.graph.steps import STEPS_IN_WINDOW
from collexport.protocol.events import SECOND_NS, Batch, JobInfo
from collexport.report import Cause, Finding

MAX_UNEXPORTED = 100_000
# In an offline analysis there is no hurry, and a job's first steps may be this long.
LONG_STEP_NS = 120 * SECOND_NS
# Comparing pipeline stages takes this many times as long as finalizing the path.
PIPELINE_SLICES = 3


@dataclass(frozen=True)
class StragglerVerdict:
    """The texts are reasons why the job may not be healthy even without a finding, as in `Evidence`."""

    findings: tuple[Finding, ...] = ()
    lost_fraction: float = 0.0
    missing: str = ""
    too_early: str = ""
    blind_spot: str = ""
    idle: str = ""
    began_ns: Mapping[str, int] = field(default_factory=dict)  # by the finding's id
    slow_loaders: Collection[int] = ()  # the ranks whose loaders are at their limit


class StragglerDetector:
    def __init__(self, job: JobInfo, label: Callable[[str], str], is_offline: bool = False) -> None:
        """`label` gives the reported name of a process group. `is_offline` is for a job that is over."""
        self._label = label
        self._job = job
        self._is_offline = is_offline
        self.ranks: dict[int, RankIngest] = {}
        self.caused_delay_ns: Counter[tuple[int, str]] = Counter()  # by rank and cause
        self.densely_sampled: set[int] = set()  # the ranks whose threads should be sampled often
        self.on_path: list[Callable[[FinalizedPath], None]] = []  # each gets every part once it is analysed
        self.skipped_ns = 0  # the time before this has last been left out
        self._suspects: list[int] = []
        self._matcher = Matcher(job.world_size)
        first_timeout_ns = min(LONG_STEP_NS, int(job.window_seconds * SECOND_NS / 3))
        self._path = CriticalPath(first_timeout_ns if is_offline else 0)
        self.nodes = self._path.like_links.nodes  # by rank, also of those that the hub does not track
        self._history = DelayHistory()
        self.expected_waits = ExpectedWaits()
        self._wait_shares = WaitShares(self.expected_waits)
        self._majority = SlowMajority()
        self._loader_load = LoaderLoad()
        self._hidden_work = HiddenWork()
        self._fast_loaders: set[int] = set()  # these ranks, if they are a minority
        self._stages = StageComparison()
        self._masked_work = MaskedWork()
        self._hidden_pauses = HiddenPauses()
        self._what_ifs: dict[ScenarioOrRanks, WhatIf] = {Scenario.EQUAL_RANKS: WhatIf(Scenario.EQUAL_RANKS)}
        self._debouncer = Debouncer()
        self._causes: dict[int, Cause] = {}  # the causes of the latest candidates, by rank
        self._completed: deque[Collective] = deque(maxlen=MAX_UNEXPORTED)
        self._began_ns: int | None = None
        self.until_ns = 0
        self._is_resuming = False  # true from a skip until the next part of the path
        self._drops_ns: dict[int, int] = {}  # when each rank last reported dropped events
        self._released_ns: dict[int, int] = {}  # when the hub stopped tracking each of some ranks
        self._late_ranks = LateRanks()

    @property
    def window_ns(self) -> int:
        return max(int(self._job.window_seconds * SECOND_NS), STEPS_IN_WINDOW * self._path.step_ns)

    @property
    def final_ns(self) -> int:
        """All segments before this time are finalized, or so overdue that nobody should wait for them."""
        return max(self._path.finalized_ns or 0, self.until_ns - 2 * self._path.timeout_ns)

    @property
    def followed(self) -> Collection[int]:
        """These ranks' events are all analysed. Of the others, only delays on the critical path are seen."""
        return self._path.followed or self.ranks.keys()

    def add(self, batch: Batch, offset_ns: int, uncertainty_ns: int) -> None:
        rank = batch.source.rank
        self.nodes[rank] = batch.source.node
        self._released_ns.pop(rank, None)
        if rank not in self.ranks:
            if batch.farewell and batch.is_abridged:  # all ranks of a large job come to light at its end
                return
            self.ranks[rank] = RankIngest(batch, self._matcher, self._path, self._label, self.expected_waits)
        self._completed.extend(self.ranks[rank].add(batch, offset_ns, uncertainty_ns))
        if (dropped_at_ns := self.ranks[rank].timeline.dropped_at_ns) is not None:
            self.note_drops(rank, dropped_at_ns)
        self._history.note_scheduling(batch, batch.until_ns + offset_ns)
        self._loader_load.add(batch, batch.until_ns + offset_ns)
        self._hidden_work.add(batch, batch.until_ns + offset_ns)

    def announce(self, batch: Batch, offset_ns: int) -> None:
        """Takes note of a rank that the hub does not track, so that a node or a stage can be named whole."""
        self.nodes[batch.source.rank] = batch.source.node
        for event in batch.events():
            self._path.pipelines.note(batch.source.rank, event, event.time_ns + offset_ns)

    def release(self, rank: int) -> None:
        if rank in self.ranks:
            self._released_ns[rank] = self.until_ns
            self.expected_waits.set(rank, False, self.until_ns)
            self._history.release(rank)
            self._loader_load.release(rank)

    def note_drops(self, rank: int, time_ns: int) -> None:
        self._drops_ns[rank] = max(time_ns, self._drops_ns.get(rank, time_ns))

    def add_sampled(self, sampled: SampledEvents) -> None:
        """Takes the events that the hub has fetched. Meanwhile, `add` gets only abridged batches."""
        self._path.followed = [rank for rank in sampled.followed if rank in self.ranks]
        for fetched in (EventRange(*fields) for fields in sampled.runs):
            if fetched.rank in self.ranks:
                completed = list(self.ranks[fetched.rank].add_sampled(fetched))
                self._completed.extend(completed)
                self._late_ranks.add(completed)

    def skip(self, until_ns: int) -> None:
        """Goes on from a later time, because the events before it are left out."""
        self._shift(until_ns - (self._path.finalized_ns or until_ns))
        self._is_resuming, self.skipped_ns = True, until_ns
        self._path.skip(until_ns)
        self._stages.interrupt()
        self._late_ranks.clear()
        for ingest in self.ranks.values():
            ingest.interrupt()

    def focus(self) -> Focus:
        path = self._path
        slice_ns = path.timeout_ns * (PIPELINE_SLICES if path.pipelines.stages else 1)
        times_ns = path.finalized_ns or 0, path.timeout_ns, slice_ns
        verdict = self._debouncer.active, bool(self._too_early()), Scenario.USUAL_LINKS in self._what_ifs
        lookups = path.pipelines.with_partners, self._late_ranks.until
        return Focus(self._suspects, self.densely_sampled, *times_ns, *verdict, *lookups)

    def advance(self, until_ns: int, is_last: bool = False) -> list[Collective]:
        """Analyses up to a time before which nothing more will come. Returns the collectives now done."""
        self.until_ns = max(self.until_ns, until_ns)
        since_ns = self._path.finalized_ns
        for part in self._path.advance(self.until_ns, is_last):
            if part.path and self._is_resuming:  # its peers' segments may have ended before the slice
                self._shift(part.path[0].end_ns - (since_ns or part.path[0].end_ns))
                self._is_resuming = False
            elif part.path:
                self._analyse(part, since_ns)
                for observer in self.on_path:
                    observer(part)
        window_ns = self.window_ns
        remembered_ns = self.until_ns - thresholds.REMEMBERED_WINDOWS * window_ns
        self._history.forget(self.until_ns - window_ns, remembered_ns)
        self._forget_released()
        self._late_ranks.forget(until_ns)
        self._loader_load.forget(remembered_ns)
        self._hidden_work.forget(self.until_ns - window_ns)
        self._matcher.forget((self._path.finalized_ns or 0) - self._path.timeout_ns)

        analysed = []
        while self._completed and self._is_analysed(self._completed[0]):
            if (collective := self._completed.popleft()).plausible:
                analysed.append(collective)
        return analysed

    def flush(self) -> list[Collective]:
        """Returns the collectives that remain when the job has ended."""
        rest, self._completed = self._completed, deque(maxlen=MAX_UNEXPORTED)
        return [collective for collective in rest if collective.plausible]

    def verdict(self, date_of: Callable[[int], str]) -> StragglerVerdict:
        """Returns the verdict as of the latest `advance`. `date_of` gives the timestamp of a time."""
        stats, idle_ns = self.window_stats(), self.until_ns - (self._path.finalized_ns or self.until_ns)
        is_idle = idle_ns > (2 * self._path.timeout_ns if not self._too_early() else 2 * self.window_ns)
        remedy = "so a straggler could go unseen: raise COLLEXPORT_QUEUE_SIZE"
        doubts = StragglerVerdict(
            missing=f"events were dropped, {remedy}" * self._has_drops(self.until_ns - self.window_ns),
            too_early=self._too_early(),
            idle=f"the ranks have finished no collective together for {idle_ns // SECOND_NS} s" * is_idle,
        )
        if stats is None:
            return replace(doubts, too_early=doubts.too_early or "no collective has finished in the window")
        half_seen = {rank for rank, ingest in self.ranks.items() if ingest.latest.unseen_calls}
        rules = StragglerRules(stats, self._debouncer.active, half_seen)
        candidates = rules.candidates()
        ranks = self.ranks if candidates else {}
        late = {rank: c.diagnosis.cause for c in candidates if c.kind == "straggler" for rank in c.ranks}
        latest, rates = {r: i.latest for r, i in ranks.items()}, {r: i.gc_rate() for r, i in ranks.items()}
        findings = self._debouncer.update(
            candidates, MessageContext(self.nodes, latest, rates, late), date_of
        )
        lost_fraction = round(min(1.0, rules.lost_fraction(candidates)), 4)

        self._choose_suspects(stats)
        not_gc = (c for c in candidates if c.diagnosis.cause != "gc")
        self._causes = {rank: c.diagnosis.cause for c in not_gc for rank in c.involved}
        blind_spot = rules.doubt or find_blind_spot(stats, self.ranks.values(), self._majority.imbalance)
        found = replace(doubts, findings=findings, lost_fraction=lost_fraction, blind_spot=blind_spot)
        return replace(found, began_ns=self._debouncer.began_ns, slow_loaders=stats.loaders.ranks)

    def update_suspects(self) -> bool:
        """Chooses the suspects, as each verdict does. Returns False if it is too early for that."""
        if (stats := self.window_stats()) is not None:
            self._choose_suspects(stats)
        return stats is not None

    def _forget_released(self) -> None:
        """A rank stays for as long as its delays are remembered."""
        before_ns = self.until_ns - 3 * self._path.timeout_ns
        for rank in [rank for rank, time_ns in self._released_ns.items() if time_ns < before_ns]:
            if not self._history.buckets.get((rank,)) and rank not in self._path.followed:
                self._history.buckets.pop((rank,), None)
                self._path.remove(rank)
                del self.ranks[rank], self._released_ns[rank]

    def _shift(self, by_ns: int) -> None:
        """Moves all that is known to a later time, as if the time that was not analysed had not passed."""
        by_ns = max(0, by_ns)
        self._began_ns = self._began_ns and self._began_ns + by_ns
        self._history.shift(by_ns)
        self._debouncer.shift(by_ns)
        for what_if in self._what_ifs.values():
            what_if.shift(by_ns)

    def _choose_suspects(self, stats: WindowStats) -> None:
        self._suspects, self.densely_sampled, scenarios = choose_suspects(stats)
        self.densely_sampled.update(self._majority.sampled)
        slow = stats.loaders.ranks
        self._fast_loaders = self.ranks.keys() - slow if 2 * len(slow) > len(self.ranks) else set()
        self._what_ifs = {s: self._what_ifs.get(s) or WhatIf(s) for s in scenarios}

    def window_stats(self) -> WindowStats | None:
        window, finalized_ns = self._window(), self._path.finalized_ns
        if window is None or finalized_ns is None:
            return None
        origins = {*((rank,) for rank in self.ranks), *self._path.pipelines.ranks_by_stage().values()}
        return WindowStats(
            self._history,
            sorted(origins),
            self._what_ifs,
            window,
            finalized_ns,
            self._loader_load,
            self._majority,
            self._hidden_work,
        )

    def _analyse(self, part: FinalizedPath, since_ns: int | None) -> None:
        """Compares the part's segments, attributes and records its delays, and simulates each what-if."""
        last, window_ns, pipelines = part.path[0], self.window_ns, self._path.pipelines
        self._began_ns = self._began_ns or part.path[-1].begin_ns
        self._masked_work.restore(part.segments)
        self._hidden_pauses.discount(part.segments)
        least_share = self._job.min_lost_fraction
        self._wait_shares.add(part.segments, set(self.followed), window_ns)
        imbalance = self._wait_shares.imbalance(pipelines.stages, thresholds.LARGE_RATIO * least_share)
        self._majority.add(part, imbalance, bucket_ns(window_ns), least_share)
        # The other ranks have been fetched because they were late.
        is_partial = 0 < len(self._path.followed) < len(self.nodes)
        norm = self._fast_loaders or self._majority.norm or set(self._path.followed if is_partial else ())
        peers = PeerComparison(part.timelines, self.expected_waits, norm)
        for segment in part.segments:
            peers.compare(segment)
        # The first rank of each stage represents it, so it should be one whose calls are all there.
        complete = self._path.followed or [rank for rank in pipelines.stages if rank not in self._drops_ns]
        stages = {rank: pipelines.stages[rank] for rank in complete if rank in pipelines.stages}
        others = part.timelines.keys() & pipelines.stages.keys() if is_partial else pipelines.stages
        self._stages.compare(
            part.segments, stages | {r: pipelines.stages[r] for r in others}, self._path.step_ns
        )
        attribution = DelayAttribution(part.segments, peers, pipelines.ranks_by_stage())
        delays = [delay for delay in attribution.delays(part.path) if delay.gc_ns or delay.other_ns]
        _mark_late_collectives(part, delays)

        untraced_ns = max(0, part.path[-1].end_ns - since_ns) if part.path[-1].follows_gap and since_ns else 0
        self._history.note_path(
            last, attribution.compared_ns, attribution.uncompared_ns + untraced_ns, window_ns
        )
        if attribution.unseen_ns:
            self._history.note_unseen(last.end_ns, attribution.unseen_ns)
        if self._has_drops(part.path[-1].end_ns - self._path.timeout_ns):
            self._history.note_gap(last.end_ns, attribution.missed_ns)
        for delay in reversed(delays):
            rank = delay.segment.rank
            self._history.add(delay, window_ns)
            self.caused_delay_ns[rank, "gc"] += delay.gc_ns
            self.caused_delay_ns[rank, self._causes.get(rank, "unknown")] += delay.other_ns
        slowdown_ns = 0
        for segment in reversed(attribution.traced):
            if (slowdown := segment.wait.slowdown) and slowdown.excess_ns:
                self._history.add_slowdown(segment, slowdown, window_ns)
                slowdown_ns += slowdown.excess_ns

        for scenario, what_if in self._what_ifs.items():
            excess_ns = sum(delay.gc_ns + delay.other_ns for delay in delays if _is_fixed(delay, scenario))
            what_if.simulate(part, slowdown_ns if scenario is Scenario.USUAL_LINKS else excess_ns)
            what_if.forget(last.end_ns - self._path.timeout_ns, last.end_ns - window_ns)
        self.expected_waits.forget((since_ns or 0) - self._path.timeout_ns)

    def _is_analysed(self, collective: Collective) -> bool:
        age_ns = (self._path.finalized_ns or 0) - collective.last_arrival.start_ns
        calls = collective.calls.values()
        return age_ns > self._path.timeout_ns or (age_ns >= 0 and all(call.has_ended for call in calls))

    def _has_drops(self, since_ns: int) -> bool:
        return any(time_ns > since_ns for time_ns in self._drops_ns.values())

    def _window(self) -> Window | None:
        length_ns, finalized_ns = self.window_ns, self._path.finalized_ns
        if self._began_ns is None or finalized_ns is None:
            return None
        since_ns, min_fraction = self.until_ns - length_ns, self._job.min_lost_fraction
        observed_ns = finalized_ns - max(self._began_ns, since_ns)
        if observed_ns <= 0:
            return None
        return Window(self.until_ns, length_ns, since_ns, observed_ns, min_fraction, self._is_offline)

    def _too_early(self) -> str:
        """A job is healthy only if a straggler would have shown by now."""
        if len(self._history.judged) <= thresholds.MIN_REPEATS:
            return "too few collectives for a verdict yet"
        # Replicas that are equally fast may still form a slow stage.
        if self._path.pipelines.stages and self._stages.compared_ns < MIN_PERIOD_NS:
            return "the pipeline's stages have not been compared for long enough"
        return ""


def _is_fixed(delay: AttributedDelay, scenario: ScenarioOrRanks) -> bool:
    if isinstance(scenario, frozenset):
        return scenario.issuperset(delay.origin)
    if scenario is Scenario.BALANCED_STAGES:
        return delay.of_stage
    return scenario in (Scenario.EQUAL_RANKS, Scenario.FAST_RANKS)


def _mark_late_collectives(part: FinalizedPath, delays: list[AttributedDelay]) -> None:
    """Notes each delay on the collective that it made late, for the traces."""
    late_for, by_segment = None, defaultdict(list)
    for delay in delays:
        by_segment[delay.segment].append(delay)
    for segment in part.path:
        if not segment.ends_in_wait:
            late_for = segment.call.collective
        for delay in by_segment[segment]:
            if late_for is not None and segment.rank in late_for.calls:
                late_for.delay_ns += delay.gc_ns + delay.other_ns
                late_for.late_rank = segment.rank
                late_for.pauses += tuple(delay.pauses)
