"""Runs the analysis of one job. The hub, the replay of a recording and the simulator all go through it."""

from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import replace

from collexport.analysis import rank_metadata
from collexport.analysis.counters import Counters
from collexport.analysis.failures.detector import FailureDetector, FailureVerdict
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.hardware import Hardware
from collexport.analysis.inputs import (
    AnalysisInput,
    BatchReceived,
    EventsDropped,
    MismatchCandidate,
    Note,
    ProcessExited,
    RankAnnounced,
    RankReconnected,
    RankReleased,
    SampledEvents,
    Tick,
    TimeSkipped,
    UnsentBatch,
)
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.network_findings import NetworkFindings
from collexport.analysis.rank_metadata import Nodes, ProbeErrors
from collexport.analysis.rank_names import ranks_in, who
from collexport.analysis.snapshot import Snapshot
from collexport.analysis.state import Evidence, decide
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.steps.detector import PaceVerdict
from collexport.analysis.stragglers.detector import StragglerDetector, StragglerVerdict
from collexport.analysis.stragglers.focus import Focus
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.protocol.events import SECOND_NS, Batch, Device, JobInfo, RankIdentity
from collexport.protocol.rank_table import MAX_INLINE_RANKS
from collexport.report import ENDED_STATES, Finding, RankInfo, Report, State, timestamp

# Ranks do not leave at quite the same moment. The straggler verdict is kept for this long after the first.
LEAVING_NS = 5 * SECOND_NS
# A large job's list of ranks is renewed only this often.
LISTING_NS_PER_RANK = 300_000
_UNEXAMINED = (
    "the ranks' waits or their pace have changed, and the search for the cause waits for CPU time: "
    "raise COLLEXPORT_CPU_BUDGET"
)


class Analyzer:
    """Takes batches and other inputs as they come, and gives a snapshot at each tick.

    `record` is given each input that the analysis has taken, and each tick. An analyzer that is given those
    again makes the same snapshots, except for the counts that agents have added to `counters`.
    """

    def __init__(
        self,
        job: JobInfo,
        run_id: str,
        lost_time: LostTimeHistory | None = None,
        record: Callable[[AnalysisInput | Tick], None] = lambda _: None,
    ) -> None:
        self.job = job
        self.run_id = run_id
        self.state: State = "starting"
        self.notes: tuple[str, ...] = ()
        self.received_until_ns: dict[int, int] = {}  # by rank, on the common clock
        self._lost_time = lost_time
        self._record = record
        self.counters = Counters(job.world_size)
        self._stragglers = StragglerDetector(job, self.counters.label)
        self._steps = StepAnalysis(job, self._stragglers)
        self._histories: list[LostTimeHistory] = []
        if lost_time is not None:
            self.keep(lost_time)
        self._failures = FailureDetector(job)
        self._hardware = Hardware()
        self._nodes = Nodes()
        self._probe_errors = ProbeErrors()
        self._network = NetworkFindings()
        self._devices: dict[int, Device] = {}
        self._unseen: dict[int, str] = {}  # how ranks communicate unseen
        self._downsampling_note: str | None = None
        self._has_unexamined_change = False
        self._slow: StragglerVerdict | None = None
        self._pace = PaceVerdict()
        self._absent = ""
        self._had_ended = False
        self._ranks: tuple[RankInfo, ...] = ()
        self._listed_ns = 0

    @property
    def exits(self) -> Collection[RankExit]:
        return self._failures.exits.values()

    @property
    def unmonitored(self) -> Collection[int]:
        """These ranks have called `disable()`."""
        return self._failures.unmonitored

    @property
    def examined_ranks(self) -> int:
        """The search for stragglers has had the events of this many ranks of late."""
        return len(self._stragglers.ranks)

    def attach(self, timeline: TimelineBuffer) -> None:
        """From now on, the timeline gets each part of the job once it is analysed."""
        timeline.attach(self._stragglers, self._steps)

    def keep(self, history: LostTimeHistory) -> None:
        """From now on, each tick adds to this history."""
        history.steps = self._steps.history
        self._histories.append(history)

    def identify(self, rank: RankIdentity) -> RankIdentity:
        """Returns the rank with the name that its node has in reports."""
        return self._nodes.named(rank)

    def focus(self) -> Focus:
        focus = self._stragglers.focus()
        is_undecided, counting = focus.is_undecided or self._pace.is_undecided, self._steps.counting_rank
        return focus._replace(is_undecided=is_undecided, counting_rank=counting or 0)

    def ingest(self, *inputs: AnalysisInput) -> None:
        for each in inputs:
            self._apply(each)
            self._record(each)

    def tick(self, tick: Tick) -> Snapshot:
        stragglers = self._stragglers
        self.counters.count(tick.now_ns)
        collectives = [] if tick.whole_until_ns is None else stragglers.advance(tick.whole_until_ns)
        failures = self._failures.verdict(tick, stragglers.window_ns)
        self._steps.advance(collectives)
        report = self._report(tick, failures)
        for history in () if self._had_ended else self._histories:
            history.add_delays(stragglers, collectives, tick.now_ns)
            history.add_report(report, tick)
        self._had_ended = report.state in ENDED_STATES
        self._record(tick)
        return Snapshot(
            report=report,
            collectives=collectives + stragglers.flush() if self._had_ended else collectives,
            counters=self.counters,
            steps=self._steps,
            caused_delay_ns=stragglers.caused_delay_ns,
            probe_errors=self._probe_errors.total,
            lost_time=self._lost_time,
            downsampling_note=self._downsampling_note,
            wants_stacks=failures.wants_stacks,
            densely_sampled=stragglers.densely_sampled,
        )

    def _apply(self, each: AnalysisInput) -> None:
        match each:
            case BatchReceived(batch, offset_ns, uncertainty_ns):
                self._note_rank(batch := self._named(batch), offset_ns)
                if not batch.is_abridged:
                    self.counters.add(batch, offset_ns)
                self.received_until_ns[batch.source.rank] = batch.until_ns + offset_ns
                self._stragglers.add(batch, offset_ns, uncertainty_ns)
                self._steps.add(batch, offset_ns)
                self._failures.add(batch, offset_ns)
            case RankAnnounced(batch, offset_ns):
                self._note_rank(batch := self._named(batch), offset_ns)
                self._stragglers.announce(batch, offset_ns)
                self._steps.note_rank(batch.source)
                self._failures.sources[batch.source.rank] = batch.source
            case RankReleased(rank):
                self.received_until_ns.pop(rank, None)
                self._stragglers.release(rank)
                self._failures.release(rank)
                self._hardware.release(rank)
            case EventsDropped(rank, time_ns):
                self._stragglers.note_drops(rank, time_ns)
            case UnsentBatch(batch, offset_ns):
                self._failures.add(batch := self._named(batch), offset_ns)
                self._hardware.add(batch, offset_ns)
            case ProcessExited(rank, gone_ns, exit_code, got_sigterm):
                self._failures.add_exit(rank, gone_ns, exit_code, got_sigterm)
            case RankReconnected(rank):
                self._failures.add_reconnect(rank)
            case Note(text):
                self.notes += (text,)
            case SampledEvents():
                self._stragglers.add_sampled(each)
                self._has_unexamined_change = each.has_unexamined_change
                self._downsampling_note = _describe_downsampling(each, self.job.world_size)
            case TimeSkipped(until_ns, is_last):
                self._stragglers.skip(until_ns)
                self._has_unexamined_change &= not is_last
                self._downsampling_note = None if is_last else self._downsampling_note
            case MismatchCandidate():
                self._failures.compare(each)

    def _named(self, batch: Batch) -> Batch:
        source = self.identify(batch.source)
        return batch if source is batch.source else replace(batch, source=source)

    def _note_rank(self, batch: Batch, offset_ns: int) -> None:
        self.counters.note_rank(batch)
        self._network.add(batch)
        self._probe_errors.add(batch)
        self._hardware.add(batch, offset_ns)
        if batch.unseen_calls:
            self._unseen[batch.source.rank] = " and ".join(batch.unseen_calls)
        if batch.device is not None:
            self._devices[batch.source.rank] = batch.device

    def _describe_absent(self, tick: Tick) -> str:
        size, heard = self.job.world_size, self.counters.sources
        if tick.reporting >= size or tick.whole_until_ns is None:
            return ""
        gone = {*tick.silent, *ranks_in(tick.unheard), *self.unmonitored, *self._failures.exits}
        absent = sorted(gone | set(range(size)).difference(heard))
        whom = who(absent, (heard[rank].node for rank in absent if rank in heard))
        missing = f": nothing comes from {whom}" if absent else ""
        reason = ", as a shard of the hub is down" if tick.cut_off else ""
        return f"only {tick.reporting} of {size} ranks report{missing}{reason}"

    def _list_ranks(self, now_ns: int, has_ended: bool) -> tuple[RankInfo, ...]:
        size = self.job.world_size
        is_due = now_ns - self._listed_ns >= LISTING_NS_PER_RANK * size or has_ended != self._had_ended
        if is_due or size <= MAX_INLINE_RANKS or not self._ranks:
            self._ranks, self._listed_ns = self.counters.rank_infos(), now_ns
        return self._ranks

    def _report(self, tick: Tick, failures: FailureVerdict) -> Report:
        now, window_ns = timestamp(tick.now), self._stragglers.window_ns
        # The report of a job that has ended keeps the last verdict on its stragglers.
        left_ns = min((rank_exit.time_ns for rank_exit in self.exits), default=None)
        has_ended = failures.state in ENDED_STATES
        if self._slow is None or not (has_ended or (left_ns and tick.now_ns - left_ns < LEAVING_NS)):
            self._slow = self._stragglers.verdict(tick.date_of)
            self._pace = self._steps.verdict(self._slow, tick.date_of)
            self._absent = self._describe_absent(tick)

        slow, network = self._slow, self._network.findings(now)
        if (cut_off := set(ranks_in(tick.cut_off))) and not has_ended:
            slow = replace(slow, findings=_sparing(cut_off, slow.findings))
            if (kept := _sparing(cut_off, failures.findings)) != failures.findings:
                failures = replace(failures, findings=kept, state=failures.state if kept else None)
        steps, traffic = self._steps.summary(has_ended)
        slower = sorted(slow.findings + self._pace.findings, key=lambda finding: -finding.lost_fraction)
        found = self._steps.with_steps((*failures.findings, *slower), slow.began_ns)
        explained = (self._hardware.explain(f, min(left_ns or tick.now_ns, tick.now_ns)) for f in found)
        findings = (*(rank_metadata.with_devices(finding, self._devices) for finding in explained), *network)
        lost_fraction = max([slow.lost_fraction, *(finding.lost_fraction for finding in findings)])
        evidence = Evidence(
            findings=findings,
            lost_fraction=lost_fraction,
            min_lost_fraction=self.job.min_lost_fraction,
            stopped=None if failures.state is None else (failures.state, failures.summary),
            missing=slow.missing or self._absent or ("" if failures.expected_wait else slow.idle),
            too_early="" if failures.expected_wait else slow.too_early,
            blind_spot=failures.doubt
            or slow.blind_spot
            or self._pace.doubt
            or _UNEXAMINED * self._has_unexamined_change,
            expected_wait=failures.expected_wait,
        )
        state, summary = decide(evidence, self.state)
        self.state = state
        if failures.findings:
            summary = findings[0].summary
        elif findings and has_ended:
            summary += f"; until then, {findings[0].summary}"
        gaps = rank_metadata.device_notes(self._devices) + self._probe_errors.notes()
        gaps += rank_metadata.unseen_notes(self._unseen) + self._hardware.notes()
        return Report(
            job=self.job.name,
            run_id=self.run_id,
            attempt=self.job.attempt,
            scheduler_job_id=self.job.scheduler_job_id,
            user=self.job.user,
            generated_at=now,
            state=state,
            summary=summary,
            world_size=self.job.world_size,
            ranks_reporting=len(self.counters.sources) if state == "finished" else tick.reporting,
            window_seconds=round(window_ns / SECOND_NS, 3),
            lost_fraction=lost_fraction,
            findings=findings,
            ranks=self._list_ranks(tick.now_ns, has_ended),
            notes=(*self.notes, *filter(None, [self._downsampling_note]), *gaps),
            steps=steps,
            traffic=traffic,
        )


def _sparing(ranks: Set[int], findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if ranks.isdisjoint(finding.ranks))


def _describe_downsampling(sampled: SampledEvents, world_size: int) -> str | None:
    how, budget = [], sampled.cpu_budget
    if len(sampled.followed) < world_size:
        how.append(f"follows {len(sampled.followed)} ranks and whichever hold those up")
    if sampled.share < 1:
        how.append(f"takes slices that make up {max(0.01, sampled.share):.0%} of the time")
    if not (how or budget):
        return None
    return (
        f"This job makes {sampled.events_per_second:,} events a second. All are counted, and checked for "
        f"hangs and mismatches. The search for stragglers {', and '.join(how) or 'may have to skip some'}."
    ) + (f" That keeps collexport within COLLEXPORT_CPU_BUDGET, {budget:.0%} of a core." if budget else "")
