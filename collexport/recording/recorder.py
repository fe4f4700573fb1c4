"""Records a run on a thread of its own, so that a slow or dead disk never holds up the hub."""

import socket
import threading
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from queue import SimpleQueue

from collexport.analysis.finding_history import FindingHistory
from collexport.analysis.run_summary import RunSummary, summarize
from collexport.analysis.snapshot import Snapshot
from collexport.protocol.events import JobInfo
from collexport.recording import records
from collexport.recording.pruning import prune
from collexport.recording.runs import CLEARED, REPORT, SUMMARY, VERSION, Manifest, name_in_folder
from collexport.recording.writer import RunWriter
from collexport.report import ENDED_STATES, Finding, Report

MAX_BACKLOG_BYTES = 256 * 2**20
MAX_STUCK_SECONDS = 60.0
# The hub waits this long for the disk, at the beginning and at the end of a run.
DISK_TIMEOUT_SECONDS = 1.0
# The report is written when its verdict changes, and otherwise this often. A large one is limited by rate.
REPORT_SECONDS = 1.0
REPORT_BYTES_PER_SECOND = 100_000
# The summary is renewed whenever the run has grown by this share, which is all that a killed hub loses of it.
SUMMARY_GROWTH = 0.05

_Item = bytes | RunSummary | tuple[Report, list[Finding]]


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
        self._history = FindingHistory()
        self._queue: SimpleQueue[_Item | None] = SimpleQueue()
        self._queued_bytes = self._written_bytes = 0  # each is changed by one thread only
        self._progressed_at = time.monotonic()  # when the backlog last shrank, or there was none
        self._verdict: object = None
        self._report_due_at = 0.0
        self._queued_reports = self._written_reports = 0
        self._summarized: tuple[object, int] = (None, 0)  # the run's phase and its periods at the time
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
        if self.problem is None:
            self._queued_bytes += len(data := records.encode(record))
            self._put(data)

    def publish(self, report: Report) -> None:
        self._history.add(report)
        verdict = (report.state, [(finding.id, finding.ranks, finding.cause) for finding in report.findings])
        if self.problem is None and (verdict != self._verdict or time.monotonic() >= self._report_due_at):
            self._verdict, self._report_due_at = verdict, float("inf")  # until it has been written
            self._queued_reports += 1
            self._put((report, self._history.cleared()))

    def publish_summary(self, snapshot: Snapshot) -> None:
        phase = (len(snapshot.report.ranks), snapshot.report.state in ENDED_STATES)
        periods = sum(period.sums.periods for period in snapshot.steps.history.periods)
        known_phase, known_periods = self._summarized
        is_due = phase != known_phase or abs(periods - known_periods) > SUMMARY_GROWTH * known_periods
        if is_due and self.problem is None:
            self._summarized = phase, periods
            self._put(summarize(snapshot))

    def close(self, last: Report) -> None:
        if not self._is_closed:
            self._verdict = None  # so that the report is written, however recent the one before
            self.publish(last)
            self._queue.put(None)
            self._is_closed = True

    def join(self, seconds: float = DISK_TIMEOUT_SECONDS) -> None:
        self._thread.join(seconds)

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
            if isinstance(item, bytes):
                writer.append(item)
                self._written_bytes += len(item)
                self._progressed_at = time.monotonic()
                if self._queue.empty():
                    writer.flush()
                continue
            writer.flush()
            if isinstance(item, RunSummary):
                writer.replace(SUMMARY, asdict(item))
                continue
            report, cleared = item
            if cleared != written:
                writer.replace(CLEARED, [asdict(finding) for finding in cleared])
                written = cleared
            size = writer.replace(REPORT, report.to_dict())
            self._written_reports += 1
            self._report_due_at = time.monotonic() + max(REPORT_SECONDS, size / REPORT_BYTES_PER_SECOND)

    def _give_up(self, reason: str) -> None:
        self.problem = self.problem or (
            f"this run cannot be recorded in {self.path.parent} ({reason}). Monitoring goes on. "
            "Set COLLEXPORT_RECORDING_DIR to another folder, or to nothing."
        )
        self._opened.set()
        self._queue.put(None)
