"""Makes the report on a recorded run by giving its events to the analysis again."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.finding_history import FindingHistory, with_cleared
from collexport.analysis.inputs import BatchReceived, Note, Tick, UnsentBatch
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.snapshot import Snapshot
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.protocol.events import SECOND_NS
from collexport.reader_types import Progress, UnreadableInput, no_progress
from collexport.recording import history, records
from collexport.recording.runs import CLEARED, HISTORY, RANKS, REPORT, Run
from collexport.report import ENDED_STATES, Report, partial

# The analysis needs this long after an exception to decide which rank was lost.
FINAL_TICK_NS = 3 * SECOND_NS
_SOME_EVENTS = (
    "Only the newest events and those around the findings were kept, so the findings are those that the hub "
    "noted at the time."
)
_SUMMARY_ONLY = "Only this run's summary was kept, so the findings are those that the hub noted at the time."


def replay(
    run: Run,
    progress: Progress = no_progress,
    lost_time: LostTimeHistory | None = None,
    timeline: TimelineBuffer | None = None,
) -> Report:
    """Returns the last report with the cleared findings. Fills in `lost_time` and `timeline` on the way."""
    numbers = list(run.segments())
    if timeline is not None and not numbers:
        raise UnreadableInput(f"{run.folder} has no events left, so it has no timeline. Leave out --trace.")
    published = run.report and with_cleared(run.report, run.cleared or ())
    if published and (not numbers or numbers[-1] >= len(numbers)):
        # Without all events the analysis would not even know where a long hang began.
        report = replace(published, notes=(*published.notes, _SOME_EVENTS if numbers else _SUMMARY_ONLY))
        if lost_time is not None or timeline is not None:
            with suppress(UnreadableInput):  # the verdict does not depend on these events
                _analyse(run, _RecordReader(run, progress), lost_time, timeline)
        problem = f"{CLEARED} is missing or damaged" if run.cleared is None else None
        if lost_time is not None and run.history is not None:
            history.restore(run.history, lost_time)
        elif lost_time is not None and (run.folder / HISTORY).exists():
            problem = problem or f"{HISTORY} is damaged"
        return _with_caveats(report, run, problem)

    events = _RecordReader(run, progress)
    if (last := _analyse(run, events, lost_time, timeline)) is None:
        problem = events.problem or "its events are cut off before the first verdict"
        remedy = f"{REPORT} there has the hub's last word" if published else "Copy the run's folder again"
        raise UnreadableInput(f"{run.folder} cannot be analysed: {problem}. {remedy}.")
    # The hub writes a report after the events that led to it.
    if published and published.generated_at > last.report.generated_at:
        return _with_caveats(published, run, events.problem or "its last events are missing")
    # What the agents have counted is not among the records.
    ranks = published.ranks if published and events.has_sums else last.report.ranks
    return _with_caveats(replace(last.report, ranks=ranks), run, events.problem)


def last_snapshot(run: Run, progress: Progress) -> tuple[Snapshot | None, str | None]:
    """Returns what the run's events alone show, and what they lack."""
    events = _RecordReader(run, progress)
    return _analyse(run, events, None, None), events.problem


def as_published(run: Run) -> Report | None:
    """Returns the hub's latest report, for callers that cannot reach the hub."""
    if (report := run.report) is None or run.has_hub:
        return report
    if not run.segments():
        report = replace(report, notes=(*report.notes, _SUMMARY_ONLY))
    return _with_caveats(report, run)


class _RecordReader:
    """Yields a run's records, and None where a file is gone. Afterwards, `problem` says what was missing."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self.problem: str | None = None
        self.has_sums = False
        self._run = run
        self._progress = progress

    def __iter__(self) -> Iterator[records.Record | None]:
        segments = self._run.segments()
        sizes = {number: path.stat().st_size for number, path in segments.items()}
        done, total = 0, max(1, sum(sizes.values()))
        for number, path in segments.items():
            if number and number - 1 not in segments:
                self.problem = f"the events before {path.name} are gone"
                yield None
            try:
                with open(path, "rb") as file:
                    for record in records.read(file):
                        self._progress("analysing", (done + file.tell()) / total)
                        self.has_sums |= isinstance(record, BatchReceived) and record.batch.is_abridged
                        yield record
            except records.CutOff:
                if not (self._run.has_hub and number == max(segments)):  # else it is just being written
                    self.problem = f"{path.name} is cut off"
                return
            except ValueError as error:
                raise UnreadableInput(
                    f"{path} is damaged ({error}). Copy it again, or read the hub's last word in {REPORT}."
                ) from None
            done += sizes[number]


def _analyse(
    run: Run,
    events: Iterable[records.Record | None],
    lost_time: LostTimeHistory | None,
    timeline: TimelineBuffer | None,
) -> Snapshot | None:
    def start() -> Analyzer:
        analyzer = Analyzer(run.manifest.job, run.manifest.run_id, lost_time)
        if timeline is not None:
            analyzer.attach(timeline)
        return analyzer

    analyzer, findings, last = start(), FindingHistory(), None
    for record in _with_final_tick(events):
        try:
            if record is None:
                analyzer = start()
                analyzer.state = "unknown"
            elif isinstance(record, Tick):
                last = analyzer.tick(record)
                findings.add(last.report)
            else:
                analyzer.ingest(record)
        except Exception as error:  # as in the hub, it starts afresh
            analyzer = start()
            analyzer.ingest(Note(f"An internal error made the analysis start afresh: {error!r}."))
    return last and replace(last, report=with_cleared(last.report, findings.cleared()))


def _with_final_tick(events: Iterable[records.Record | None]) -> Iterator[records.Record | None]:
    """Adds a last tick if a rank's exception took the hub down before its verdict.

    It adds none after a kill, since the ranks that the hub saw exit need not be all that were killed.
    """
    tick, failed_ns = None, None
    for record in events:
        yield record
        if isinstance(record, Tick):
            tick = record
        exit_info = record.batch.farewell if isinstance(record, BatchReceived | UnsentBatch) else None
        if exit_info and exit_info.outcome == "failed" and tick and failed_ns is None:
            failed_ns = tick.now_ns
    if tick and failed_ns is not None and tick.now_ns < failed_ns + FINAL_TICK_NS:
        yield replace(tick, now_ns=failed_ns + FINAL_TICK_NS, exits_known=True)


def _with_caveats(report: Report, run: Run, problem: str | None = None) -> Report:
    """Adds notes to the report if the recording ends before the job did, or is incomplete."""
    if report.state not in ENDED_STATES and not run.is_locked:
        note = f"The recording ends at {report.generated_at} with the job not over: its hub was killed, "
        note += f"or still runs on {run.manifest.host}." if run.has_hub else "or could write no more."
        report = replace(report, notes=(*report.notes, note))
        if report.state in ("healthy", "starting"):
            summary = f"it is not known how the job ended; last seen, {report.summary}"
            report = replace(report, state="unknown", summary=summary)
    if not report.ranks and (run.folder / RANKS).exists():
        problem = problem or f"{RANKS} is damaged"
    note = f"The recording is not whole: {problem}. What is readable was used."
    return partial(report, note) if problem else report
