"""Records a run on a thread of its own, so that a slow or dead disk never holds up the hub."""

import socket
import threading
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from collexport.analysis.finding_history import FindingHistory
from collexport.analysis.inputs import RankAnnounced, Tick
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.run_summary import RunSummary, summarize
from collexport.analysis.snapshot import Snapshot
from collexport.protocol import rank_table
from collexport.protocol.events import SECOND_NS, JobInfo
from collexport.recording import history, records, runs
from collexport.recording.pruning import prune
from collexport.recording.runs import CLEARED, REPORT, SUMMARY, VERSION, Manifest, name_in_folder
from collexport.recording.writer import RunWriter
from collexport.report import ENDED_STATES, Finding, RankInfo, Report

MAX_BACKLOG_BYTES = 256 * 2**20
MAX_STUCK_SECONDS = 60.0
# The hub waits this long for the disk, at the beginning and at the end of a run.
DISK_TIMEOUT_SECONDS = 1.0
# The report is written when its verdict changes, and otherwise this often. A large one is limited by rate.
REPORT_SECONDS = 1.0
REPORT_BYTES_PER_SECOND = 100_000
# The summary is renewed whenever the run has grown by this share, which is all that a killed hub loses of it.
SUMMARY_GROWTH = 0.05

# The history is renewed likewise, but not in less time than this.
HISTORY_NS = 10 * SECOND_NS
# A long list of ranks is written when it gains ranks and at the end, and otherwise this seldom.
RANKS_NS = 60 * SECOND_NS


class _Published(NamedTuple):
    report: Report
    cleared: list[Finding]
    is_news: bool  # a finding has appeared


class _Records(NamedTuple):
    data: bytes
    tick_ns: int  # of the latest tick


class _RankTable(NamedTuple):
    ranks: tuple[RankInfo, ...]


_Item = _Records | RunSummary | LostTimeHistory | _Published | _RankTable


@dataclass(frozen=True)
class Archive:
    """Where a hub keeps its recordings, how large each may get, and the hub's URL to note in them."""

    root: Path
    cap_bytes: int
    url: str
    _pruning: threading.Lock = field(default_factory=threading.Lock, compare=False)

    def make_room(self) -> None:
        """A shared hub's jobs often start together, and one pass over the folder serves them all."""
        if self._pruning.acquire(blocking=False):
            try:
                prune(self.root, self.cap_bytes)
            finally:
                self._pruning.release()


def archive_at(folder: str | None, megabytes: float, url: str) -> Archive | None:
    return None if folder is None else Archive(Path(folder), int(megabytes * 10**6), url)


class Recorder:
    """Records one run. After the first error it records no more, and `problem` says why.

    Once it is closed it holds no thread and no descriptor, but it opens again if it is given more to record.
    """

    def __init__(self, archive: Archive, job: JobInfo, run_id: str) -> None:
        began = datetime.now(timezone.utc)
        name = f"{began:%Y%m%d-%H%M%S}-{name_in_folder(job.name)}-{run_id}"
        self._manifest = Manifest(
            format="collexport recording",
            version=VERSION,
            folder=name,
            run_id=run_id,
            began=began,
            job=job,
            host=socket.gethostname(),
            url=archive.url,
        )
        self.path = archive.root / name
        self.problem: str | None = None
        self._archive = archive
        self._writer: RunWriter | None = None
        self._is_closed = False
        self.history = LostTimeHistory(is_whole=True)  # the analysis adds to it
        self._findings = FindingHistory()
        self._finding_ids: set[str] = set()
        self._began_ns: int | None = None
        self._now_ns = self._history_ns = self._ranks_ns = 0
        self._listed: tuple[int, bool] = 0, False  # how many ranks, and whether the run had ended
        self._queue: SimpleQueue[_Item | None] = SimpleQueue()
        self._held: list[bytes] = []  # the records that go with the next one
        self._queued_bytes = self._written_bytes = 0  # each is changed by one thread only
        self._progressed_at = time.monotonic()  # when the backlog last shrank, or there was none
        self._verdict: object = None
        self._report_due_at = 0.0
        self._queued_reports = self._written_reports = 0
        self._summarized = (-1, False), 0  # the run's phase and its periods at the time
        self._opened = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self._opened.wait(DISK_TIMEOUT_SECONDS)

    @property
    def is_up_to_date(self) -> bool:
        """The latest verdict is on the disk with the events behind it, or never will be."""
        return self.problem is not None or self._written_reports == self._queued_reports

    def write(self, record: records.Record) -> None:
        if not (backlog := self._queued_bytes - self._written_bytes):
            self._progressed_at = time.monotonic()
        is_stuck = time.monotonic() - self._progressed_at > MAX_STUCK_SECONDS
        if self.problem is None and (is_stuck or backlog > MAX_BACKLOG_BYTES):
            self._give_up("the disk does not keep up")
        if isinstance(record, Tick):
            self._now_ns, self._began_ns = record.now_ns, self._began_ns or record.now_ns
        if self.problem is None:
            self._held.append(records.encode(record))
            if not isinstance(record, RankAnnounced):  # Those come by the thousand, and change no verdict.
                self._queued_bytes += len(data := b"".join(self._held))
                self._put(_Records(data, self._now_ns))
                self._held = []

    def publish(self, report: Report) -> None:
        self._findings.add(report)
        verdict = (report.state, [(finding.id, finding.ranks, finding.cause) for finding in report.findings])
        if self.problem is None and (verdict != self._verdict or time.monotonic() >= self._report_due_at):
            self._verdict, self._report_due_at = verdict, float("inf")  # until it has been written
            self._queued_reports += 1
            earlier, self._finding_ids = self._finding_ids, {finding.id for finding in report.findings}
            head = self._without_long_list(report)
            self._put(_Published(head, self._findings.cleared(), bool(self._finding_ids - earlier)))

    def publish_summary(self, snapshot: Snapshot) -> None:
        phase = (len(snapshot.report.ranks), snapshot.report.state in ENDED_STATES)
        periods = sum(period.sums.periods for period in snapshot.steps.history.periods)
        known_phase, known_periods = self._summarized
        is_due = phase != known_phase or abs(periods - known_periods) > SUMMARY_GROWTH * known_periods
        if is_due and self.problem is None:
            self._summarized = phase, periods
            self._put(summarize(snapshot))
        least_ns = max(HISTORY_NS, SUMMARY_GROWTH * (self._now_ns - (self._began_ns or 0)))
        if phase[1] != known_phase[1] or self._now_ns - self._history_ns > least_ns:
            self._publish_history()

    def close(self, last: Report) -> None:
        if not self._is_closed:
            self._verdict = None  # so that the report is written, however recent the one before
            self._publish_history()
            self.publish(last)
            self._queue.put(None)
            self._is_closed = True

    def join(self, seconds: float = DISK_TIMEOUT_SECONDS) -> None:
        self._thread.join(seconds)

    def _publish_history(self) -> None:
        self._history_ns = self._now_ns
        if self.problem is None:
            self._put(self.history.copy())

    def _without_long_list(self, report: Report) -> Report:
        if len(report.ranks) <= rank_table.MAX_INLINE_RANKS:
            return report
        listed = len(report.ranks), report.state in ENDED_STATES
        if listed != self._listed or self._now_ns - self._ranks_ns > RANKS_NS:
            self._listed, self._ranks_ns = listed, self._now_ns
            self._put(_RankTable(report.ranks))
        return replace(report, ranks=())

    def _put(self, item: _Item) -> None:
        if self._is_closed:
            self._is_closed = False
            self._thread = threading.Thread(target=self._run, args=(self._thread,), daemon=True)
            self._thread.start()
        self._queue.put(item)

    def _run(self, predecessor: threading.Thread | None = None) -> None:
        archive = self._archive
        if predecessor:
            predecessor.join()
            if self.problem:
                return
        if not archive.root.is_absolute():  # `~` has stayed as it was, and would become a folder of the job's
            self._give_up("this user has no home folder")
            return
        try:
            if self._writer:
                self._writer.open()
            else:
                self._writer = RunWriter(self.path, self._manifest, archive.cap_bytes)
                self._opened.set()
                threading.Thread(target=archive.make_room, daemon=True).start()
            with closing(self._writer):
                self._drain(self._writer)
        except (OSError, ValueError) as error:
            self._give_up(getattr(error, "strerror", None) or str(error))
            archive.make_room()  # old runs may be what has filled the disk

    def _drain(self, writer: RunWriter) -> None:
        written = None
        while (item := self._queue.get()) is not None:
            if isinstance(item, _Published):
                writer.flush()
                if item.cleared != written:
                    writer.replace(CLEARED, [asdict(finding) for finding in item.cleared])
                    written = item.cleared
                self._write_report(writer, item)
            elif isinstance(item, _Records):
                record, writer.now_ns = item
                writer.append(record)
                self._written_bytes += len(record)
                self._progressed_at = time.monotonic()
            elif isinstance(item, RunSummary):
                writer.replace(SUMMARY, asdict(item))
            elif isinstance(item, _RankTable):
                writer.replace(runs.RANKS, rank_table.to_json(item.ranks))
            elif sums := history.stored(item, self._manifest.job.world_size):
                writer.replace(runs.HISTORY, runs.history_bytes(sums))
            if self._queue.empty():
                writer.flush()

    def _write_report(self, writer: RunWriter, published: _Published) -> None:
        if published.is_news:
            writer.retention.note_finding(writer.now_ns, int(published.report.window_seconds * SECOND_NS))
        size = writer.replace(REPORT, published.report.to_dict())
        self._written_reports += 1
        self._report_due_at = time.monotonic() + max(REPORT_SECONDS, size / REPORT_BYTES_PER_SECOND)

    def _give_up(self, reason: str) -> None:
        self.problem = self.problem or (
            f"this run cannot be recorded in {self.path.parent} ({reason}). Monitoring goes on. "
            "Set COLLEXPORT_RECORDING_DIR to another folder, or to nothing."
        )
        self._opened.set()
        self._queue.put(None)
