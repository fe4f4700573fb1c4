"""The report on a recorded run: its events go through the analysis again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.cost_history import CostHistory
from collexport.analysis.finding_history import FindingHistory, with_cleared
from collexport.analysis.inputs import BatchReceived, Note, Tick, UnsentBatch
from collexport.file_input import Progress, UnreadableInput, no_progress
from collexport.protocol.events import SECOND_NS
from collexport.recording import records
from collexport.recording.runs import CLEARED, REPORT, Run
from collexport.report import ENDED_STATES, Report, partial

# Long enough for the analysis to decide on a death.
LAST_WORD_NS = 3 * SECOND_NS


def replay(run: Run, progress: Progress = no_progress, chronicle: CostHistory | None = None) -> Report:
    """`chronicle` is filled in on the way."""
    numbers = list(run.segments())
    hubs_own = run.report and with_cleared(run.report, run.cleared or ())
    if numbers and numbers[0] > 0 and hubs_own:
        # Without its beginning the analysis would not even know where a long hang began.
        note = "Only the newest events were kept, so the findings are those that the hub noted at the time."
        report = replace(hubs_own, notes=(*hubs_own.notes, note))
        if chronicle is not None:
            with suppress(UnreadableInput):  # the verdict does not depend on these events
                _analyse(run, iter(_Events(run, progress)), chronicle)
        return _concluded(report, run, f"{CLEARED} is missing or damaged" if run.cleared is None else None)

    events = _Events(run, progress)
    if (analysed := _analyse(run, iter(events), chronicle)) is None:
        flaw = events.flaw or "its events are cut off before the first verdict"
        remedy = f"{REPORT} there has the hub's last word" if hubs_own else "Copy the run's folder again"
        raise UnreadableInput(f"{run.folder} cannot be analysed: {flaw}. {remedy}.")
    # The hub writes a report after the events that led to it.
    if hubs_own and hubs_own.generated_at > analysed.generated_at:
        return _concluded(hubs_own, run, events.flaw or "its last events are missing")
    return _concluded(analysed, run, events.flaw)


def as_published(run: Run) -> Report | None:
    """The hub's latest report, for those who cannot ask the hub."""
    return run.report if run.has_hub else run.report and _concluded(run.report, run)


class _Events:
    """Afterwards, `flaw` says what was missing."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self.flaw: str | None = None
        self._run = run
        self._progress = progress

    def __iter__(self) -> Iterator[records.Record]:
        segments = self._run.segments()
        sizes = {number: path.stat().st_size for number, path in segments.items()}
        done, total = 0, max(1, sum(sizes.values()))
        if segments and min(segments) > 0:
            self.flaw = "its beginning is gone"
        for expected, (number, path) in enumerate(segments.items(), min(segments, default=0)):
            if number != expected:
                self.flaw = f"it is cut off before {path.name}"
                return
            try:
                with open(path, "rb") as file:
                    for record in records.read(file):
                        self._progress("analysing", (done + file.tell()) / total)
                        yield record
            except records.CutOff:
                if not (self._run.has_hub and number == max(segments)):  # else it is just being written
                    self.flaw = f"{path.name} is cut off"
                return
            except ValueError as error:
                raise UnreadableInput(
                    f"{path} is damaged ({error}). Copy it again, or read the hub's last word in {REPORT}."
                ) from None
            done += sizes[number]


def _analyse(run: Run, events: Iterator[records.Record], chronicle: CostHistory | None) -> Report | None:
    job, run_id = run.manifest.job, run.manifest.run_id
    analyzer, history, last = Analyzer(job, run_id, chronicle), FindingHistory(), None
    for record in _with_last_word(events):
        try:
            if isinstance(record, Tick):
                last = analyzer.tick(record).report
                history.note(last)
            else:
                analyzer.ingest(record)
        except Exception as error:  # as in the hub, it starts afresh
            analyzer = Analyzer(job, run_id, chronicle)
            analyzer.ingest(Note(f"An internal error made the analysis start afresh: {error!r}."))
    return last and with_cleared(last, history.cleared())


def _with_last_word(events: Iterator[records.Record]) -> Iterator[records.Record]:
    """A rank's exception may take the hub down before its verdict.

    A kill gets none: the ranks that the hub saw go need not be all that were killed.
    """
    presence, failed_ns = None, None
    for record in events:
        yield record
        if isinstance(record, Tick):
            presence = record
        farewell = record.batch.farewell if isinstance(record, BatchReceived | UnsentBatch) else None
        if farewell and farewell.outcome == "failed" and presence and failed_ns is None:
            failed_ns = presence.now_ns
    if presence and failed_ns is not None and presence.now_ns < failed_ns + LAST_WORD_NS:
        yield replace(presence, now_ns=failed_ns + LAST_WORD_NS, exits_known=True)


def _concluded(report: Report, run: Run, flaw: str | None = None) -> Report:
    if report.state not in ENDED_STATES and not run.is_locked:
        note = f"The recording ends at {report.generated_at} with the job not over: its hub was killed, "
        note += f"or still runs on {run.manifest.host}." if run.has_hub else "or could write no more."
        report = replace(report, notes=(*report.notes, note))
        if report.state in ("healthy", "starting"):
            summary = f"it is not known how the job ended; last seen, {report.summary}"
            report = replace(report, state="unknown", summary=summary)
    return (
        partial(report, f"The recording is not whole: {flaw}. What is readable was used.") if flaw else report
    )
