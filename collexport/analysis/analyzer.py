"""Runs the analysis of one job. The hub, the replay of a recording and the simulator all go through it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from collexport.analysis import rank_metadata
from collexport.analysis.counters import Counters
from collexport.analysis.downsampling.controller import Downsampler
from collexport.analysis.failures.detector import FailureDetector, FailureVerdict
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.hardware import Hardware
from collexport.analysis.inputs import (
    AnalysisInput,
    BatchReceived,
    MismatchCandidate,
    Note,
    ProcessExited,
    RankReconnected,
    SampledEvents,
    Tick,
    TimeSkipped,
    UnsentBatch,
)
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.network_findings import NetworkFindings
from collexport.analysis.rank_metadata import Nodes, ProbeErrors
from collexport.analysis.rank_names import who
from collexport.analysis.snapshot import Snapshot
from collexport.analysis.state import Evidence, decide
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.steps.detector import PaceVerdict
from collexport.analysis.stragglers.detector import StragglerDetector, StragglerVerdict
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.protocol.events import SECOND_NS, Batch, Device, JobInfo, RankIdentity
from collexport.report import ENDED_STATES, Report, State, timestamp

# Ranks do not leave at quite the same moment. The straggler verdict is kept for this long after the first.
LEAVING_NS = 5 * SECOND_NS
_UNEXAMINED = (
    "the ranks' waits or their pace have changed, and the search for the cause waits for CPU time: "
    "raise COLLEXPORT_CPU_BUDGET"
)


class Analyzer:
    """Takes batches and other inputs as they come, and gives a snapshot at each tick.

    A live job has a `downsampler`. `record` is given each input that the analysis has taken after
    downsampling, and each tick. An analyzer that is given those again makes the same snapshots.
    """

    def __init__(
        self,
        job: JobInfo,
        run_id: str,
        lost_time: LostTimeHistory | None = None,
        downsampler: Downsampler | None = None,
        record: Callable[[AnalysisInput | Tick], None] = lambda _: None,
    ) -> None:
        self.job = job
        self.run_id = run_id
        self.state: State = "starting"
        self.notes: tuple[str, ...] = ()
        self.received_until_ns: dict[int, int] = {}  # by rank, on the common clock
        self._lost_time = lost_time
        self._downsampler = downsampler
        self._record = record
        self._counters = Counters()
        self._stragglers = StragglerDetector(job, self._counters.label)
        self._steps = StepAnalysis(job, self._stragglers)
        if lost_time is not None:
            lost_time.steps = self._steps.history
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

    @property
    def exits(self) -> Collection[RankExit]:
        return self._failures.exits.values()

    @property
    def unmonitored(self) -> Collection[int]:
        """These ranks have called `disable()`."""
        return self._failures.unmonitored

    def attach(self, timeline: TimelineBuffer) -> None:
        """From now on, the timeline gets each part of the job once it is analysed."""
        timeline.attach(self._stragglers, self._steps)

    def identify(self, rank: RankIdentity) -> RankIdentity:
        """Returns the rank with the name that its node has in reports."""
        return self._nodes.named(rank)

    def ingest(self, *inputs: AnalysisInput) -> None:
        for each in inputs:
            for sampled in self._downsample(each):
                self._apply(sampled)
                self._record(sampled)

    def ingest_batches(self, batches: Mapping[int, Sequence[BatchReceived]]) -> dict[int, Exception]:
        """Returns, by rank, why some batches could not be taken. That costs the other ranks nothing.

        The batches go through each stage together, which is much faster than one by one.
        """
        sampled, taken, errors = {}, [], {}
        for rank, own in batches.items():
            try:
                sampled[rank] = [each for batch in own for each in self._downsample(batch)]
            except Exception as error:
                errors[rank] = error
        for rank, inputs in sampled.items():
            try:
                for each in inputs:
                    self._apply(each)
                    taken.append(each)
            except Exception as error:
                errors[rank] = error
        for each in taken:
            self._record(each)
        return errors

    def tick(self, tick: Tick) -> Snapshot:
        stragglers = self._stragglers
        if self._downsampler and self.received_until_ns:
            focus = stragglers.focus()
            focus = focus._replace(is_undecided=focus.is_undecided or self._pace.is_undecided)
            inputs, until_ns = self._downsampler.advance(tick.now_ns, tick.whole_until_ns, focus)
            self.ingest(*inputs)
            tick = replace(tick, whole_until_ns=until_ns)
        collectives = [] if tick.whole_until_ns is None else stragglers.advance(tick.whole_until_ns)
        failures = self._failures.verdict(tick, stragglers.window_ns)
        self._steps.advance(collectives)
        report = self._report(tick, failures)
        if self._lost_time is not None and not self._had_ended:
            self._lost_time.add_delays(stragglers, collectives, tick.now_ns)
            self._lost_time.add_report(report, tick)
        self._had_ended = report.state in ENDED_STATES
        self._record(tick)
        # Only unbroken samples tell slow links from a want of cores.
        wants_samples = (
            not (self._downsampler and self._downsampler.is_paused) or stragglers.suspects_transfers
        )
        return Snapshot(
            report=report,
            collectives=collectives + stragglers.flush() if self._had_ended else collectives,
            counters=self._counters,
            steps=self._steps,
            caused_delay_ns=stragglers.caused_delay_ns,
            waited_ns=stragglers.waited_ns(),
            probe_errors=self._probe_errors.total,
            lost_time=self._lost_time,
            downsampling_note=self._downsampling_note,
            wants_stacks=failures.wants_stacks,
            densely_sampled=stragglers.densely_sampled if wants_samples else (),
        )

    def _downsample(self, each: AnalysisInput) -> list[AnalysisInput]:
        if self._downsampler and isinstance(each, BatchReceived):
            return self._downsampler.add(each)
        return [each]

    def _apply(self, each: AnalysisInput) -> None:
        match each:
            case BatchReceived(batch, offset_ns, uncertainty_ns):
                self._network.add(batch := self._named(batch))
                self._counters.add(batch, offset_ns)
                self.received_until_ns[batch.source.rank] = batch.until_ns + offset_ns
                self._stragglers.add(batch, offset_ns, uncertainty_ns)
                self._steps.add(batch, offset_ns)
                self._failures.add(batch, offset_ns)
                self._probe_errors.add(batch)
                self._hardware.add(batch, offset_ns)
                if batch.unseen_calls:
                    self._unseen[batch.source.rank] = " and ".join(batch.unseen_calls)
                if batch.device is not None:
                    self._devices[batch.source.rank] = batch.device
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

    def _describe_absent(self, tick: Tick) -> str:
        size, heard = self.job.world_size, self._counters.ranks
        if tick.reporting >= size or tick.whole_until_ns is None:
            return ""
        absent = sorted(
            {*tick.silent, *self.unmonitored, *self._failures.exits, *set(range(size)).difference(heard)}
        )
        whom = who(absent, (heard[rank].info.node for rank in absent if rank in heard))
        return f"only {tick.reporting} of {size} ranks report" + f": nothing comes from {whom}" * bool(absent)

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
        ranks = self._counters.ranks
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
            ranks_reporting=len(ranks) if state == "finished" else tick.reporting,
            window_seconds=round(window_ns / SECOND_NS, 3),
            lost_fraction=lost_fraction,
            findings=findings,
            ranks=tuple(ranks[rank].info for rank in sorted(ranks)),
            notes=(*self.notes, *filter(None, [self._downsampling_note]), *gaps),
            steps=steps,
            traffic=traffic,
        )


def _describe_downsampling(sampled: SampledEvents, world_size: int) -> str:
    how, budget = [], sampled.cpu_budget
    if len(sampled.followed) < world_size:
        how.append(f"follows {len(sampled.followed)} ranks and whichever hold those up")
    if sampled.share < 1:
        how.append(f"takes slices that make up {max(0.01, sampled.share):.0%} of the time")
    taken = "All are"
    if sampled.sent_share < 1:
        taken = f"The ranks send those of the same {max(0.01, sampled.sent_share):.0%} of the time, which are"
    return (
        f"This job makes {sampled.events_per_second:,} events a second. {taken} counted, and checked for "
        f"hangs and mismatches. The search for stragglers {', and '.join(how) or 'may have to skip some'}."
    ) + (f" That keeps collexport within COLLEXPORT_CPU_BUDGET, {budget:.0%} of a core." if budget else "")
