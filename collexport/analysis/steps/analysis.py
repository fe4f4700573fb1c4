"""Takes a job's batches and the finalized parts of its critical path, and reports on its steps."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import islice

from collexport.analysis.rank_names import spread
from collexport.analysis.steps.accounting import RankAccounting
from collexport.analysis.steps.detector import PaceDetector, PaceVerdict
from collexport.analysis.steps.history import StepHistory
from collexport.analysis.steps.period import Sums, Work, total
from collexport.analysis.steps.rhythm import Rhythm
from collexport.analysis.steps.traffic import TrafficMeter
from collexport.analysis.stragglers.detector import StragglerDetector, StragglerVerdict
from collexport.analysis.stragglers.graph.critical_path import FinalizedPath
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.protocol.events import SECOND_NS, Batch, JobInfo, RankIdentity, StepEnd
from collexport.report import SHARES, Finding, GroupTraffic, Share, Steps

# The time of this many ranks is accounted for, so that the cost does not grow with the job.
MAX_ACCOUNTED_RANKS = 32
# They take this many samples a second between them, which puts a share within 0.03 in half a minute.
SAMPLES_PER_SECOND = 40
# A verdict goes through the run's history. Once that has this many periods, one is made only this often.
FEW_PERIODS = 30
VERDICT_NS = 2 * SECOND_NS


class StepAnalysis:
    """One rank's steps stand for the job's. Without any that a rank has counted, its calls show them."""

    def __init__(self, job: JobInfo, stragglers: StragglerDetector) -> None:
        self.history = StepHistory()
        self.traffic = TrafficMeter()
        self.time_ns: dict[Share, float] = dict.fromkeys(SHARES, 0.0)  # over the whole run
        self.counting_rank: int | None = None
        self._stragglers = stragglers
        self._detector = PaceDetector(job)
        self._verdict = PaceVerdict()
        chosen = islice(dict.fromkeys(spread(job.world_size)), MAX_ACCOUNTED_RANKS)
        self._ranks = {rank: RankAccounting(rank) for rank in chosen}
        self._accounted: Collection[int] = self._ranks  # in a large job, only the followed ones
        self._machines: dict[int, str] = {}
        self._ranks_on = Counter[str]()
        self._rhythm = Rhythm(self.history)
        self._final_ns = 0  # the end of the latest period to which nothing more will be added
        self._judged_ns = 0  # that end, as of the latest verdict
        self._window: Sums | None = None  # the sums of its final periods
        self._analysed: Sums | None = None  # those of the latest window that was not skipped as a whole
        self._skipped_ns = 0  # the end of the latest skip, as of the latest part of the path
        self._began: dict[str, int | None] = {}  # the step of each active finding, by its id
        stragglers.on_path.append(self._add_part)

    def sample_seconds(self, rank: int) -> float:
        """Returns the mean time that this rank should leave between random samples, or 0 for none."""
        is_wanted = rank in self._accounted or rank == self.counting_rank
        return max(2, len(self._accounted)) / SAMPLES_PER_SECOND * is_wanted

    def note_rank(self, source: RankIdentity) -> str:
        """Returns the rank's machine."""
        if source.rank not in self._machines:
            self._machines[source.rank] = sys.intern(source.clock.partition("/")[0])
            self._ranks_on[self._machines[source.rank]] += 1
        return self._machines[source.rank]

    def add(self, batch: Batch, offset_ns: int) -> None:
        rank, machine = batch.source.rank, self.note_rank(batch.source)
        if rank in self._accounted:
            accounting, cores = self._ranks[rank], batch.source.cores
            accounting.ranks_per_core = self._ranks_on[machine] / cores if cores else 0.0
            accounting.add_samples(batch.samples, offset_ns)
        if batch.steps and self.counting_rank is None:
            self.history.restart()
        if batch.steps and (self.counting_rank is None or rank < self.counting_rank):
            self.counting_rank = rank
        if rank == self.counting_rank:
            self.history.add_worker_starts(time_ns + offset_ns for time_ns in batch.worker_starts)
            for number, time_ns in batch.steps:
                self.history.add(StepEnd(number, time_ns + offset_ns))

    def advance(self, collectives: Iterable[Collective]) -> None:
        """Call this after the straggler detector has advanced, with the collectives that it has returned."""
        for collective in collectives:
            period = self.history.period_at(collective.last_arrival.start_ns)
            self.traffic.add(collective, period.sums.traffic if period else None)
        self._finalize(self._stragglers.final_ns)

    def verdict(self, late: StragglerVerdict, date_of: Callable[[int], str]) -> PaceVerdict:
        """A job that has made no step for a whole window has no finding about its steps."""
        if self._final_ns > self._judged_ns + VERDICT_NS * (len(self.history.periods) > FEW_PERIODS):
            self._judged_ns = self._final_ns
            final = [period for period in self.history.periods if period.end_ns <= self._final_ns]
            self._verdict = self._detector.verdict(final, late, date_of)
        is_stepping = self._stragglers.until_ns - self._final_ns < self._stragglers.window_ns
        return self._verdict if is_stepping else PaceVerdict()

    def summary(self, has_ended: bool) -> tuple[Steps | None, tuple[GroupTraffic, ...]]:
        """Describes the latest window of steps. Once the job has ended, that includes its very last ones."""
        if has_ended:
            self.history.close_period()
            self._finalize(math.inf)
        if self._window is None:
            periods = self.history.since(self._final_ns - self._stragglers.window_ns)
            self._window = total(period for period in periods if period.end_ns <= self._final_ns)
        if not (sums := self._window).steps:
            return None, ()
        is_skipped = not sums.rank_ns and self._stragglers.skipped_ns > self._final_ns - sums.length_ns
        self._analysed = analysed = self._analysed if is_skipped and self._analysed else sums
        steps = Steps(
            count=self.history.count,
            seconds=round(sums.step_ns / SECOND_NS, 6),
            best_seconds=round(min(sums.step_ns, self._verdict.best_step_ns or math.inf) / SECOND_NS, 6),
            shares={name: round(share, 4) for name, share in analysed.split.shares().items()},
        )
        return steps, self.traffic.summary(analysed)

    def with_steps(self, findings: Iterable[Finding], began_ns: Mapping[str, int]) -> list[Finding]:
        """Adds the step in which each finding began. Without a time in `began_ns`, it is the current one."""
        earlier, self._began, numbered = self._began, {}, []
        for finding in findings:
            # The rhythm of the calls would give other numbers than the job's own.
            if self.counting_rank is not None and "step" not in finding.evidence:
                step = self.history.number_at(began_ns.get(finding.id, self.history.ends[-1].time_ns + 1))
                self._began[finding.id] = step = earlier.get(finding.id, step)
                details = [*finding.evidence.get("details", ()), f"It began in step {step:,}."]
                finding = replace(finding, evidence=finding.evidence | {"step": step, "details": details})
            numbered.append(finding)
        return numbered

    def _add_part(self, part: FinalizedPath) -> None:
        followed = self._stragglers.followed
        accounted = {rank: each for rank, each in self._ranks.items() if rank in followed}
        skipped_ns, self._skipped_ns = self._skipped_ns, self._stragglers.skipped_ns
        for rank in accounted if skipped_ns != self._skipped_ns else accounted.keys() - self._accounted:
            accounted[rank].interrupt()
        self._accounted = accounted if len(followed) < len(self._machines) else self._ranks
        on_path, first = set(part.path), next(iter(accounted), None)
        for segment in part.segments:
            if (accounting := accounted.get(segment.rank)) is None:
                continue
            sums = period.sums if (period := self.history.period_at(segment.end_ns)) else None
            accounting.add(segment, part.timelines[segment.rank], segment in on_path, sums)
            self.traffic.note_member(segment.call)
            if segment.rank == first and self.counting_rank is None:
                self._rhythm.add(segment, self._stragglers.skipped_ns)

    def _finalize(self, until_ns: float) -> None:
        for period in self.history.since(self._final_ns):
            if not self._final_ns < period.end_ns <= until_ns:
                continue
            sums, ranks = period.sums, len(period.sums.rank_ns)
            sums.expected_ns = self._stragglers.expected_waits.total_ns(period.begin_ns, period.end_ns)
            if self._stragglers.skipped_ns <= period.begin_ns:
                sums.work.rank_steps = sums.steps * ranks
            else:
                sums.work = Work()
            for name in SHARES if ranks else ():
                self.time_ns[name] += sums.split.time_ns(name) / ranks
            self._final_ns, self._window = period.end_ns, None
