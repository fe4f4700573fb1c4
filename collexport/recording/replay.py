"""The report on a recorded run: its events go through the analysis again."""

from collections.abc import Iterator
from dataclasses import replace

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.history import History, with_cleared
from collexport.analysis.inputs import Presence
from collexport.reading import Progress, Unreadable, quietly
from collexport.recording import records
from collexport.recording.runs import REPORT, Run
from collexport.report import ENDED_STATES, Report, partial


def replay(run: Run, progress: Progress = quietly) -> Report:
    numbers = list(run.segments())
    hubs_own = run.report and with_cleared(run.report, run.cleared or ())
    if numbers and numbers[0] > 0 and hubs_own:
        # Without its beginning the analysis would not even know where a long hang began.
        note = "Only the newest events were kept, so the findings are those that the hub noted at the time."
        return _as_of_now(replace(hubs_own, notes=(note,)), run)

    events = _Events(run, progress)
    report = _analyse(run, iter(events))
    if events.flaw is None and report is not None:
        return _as_of_now(report, run)
    flaw = events.flaw or "its events are cut off before the first verdict"
    if report is None:
        remedy = f"{REPORT} there has the hub's last word" if hubs_own else "Copy the run's folder again"
        raise Unreadable(f"{run.folder} cannot be analysed: {flaw}. {remedy}.")
    if hubs_own and hubs_own.generated_at > report.generated_at:
        report = hubs_own
    return partial(_as_of_now(report, run), f"The recording is not whole: {flaw}. What is readable was used.")


def as_published(run: Run) -> Report | None:
    """The hub's latest report, for those who cannot ask the hub."""
    return run.report and _as_of_now(run.report, run)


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
                raise Unreadable(
                    f"{path} is damaged ({error}). Copy it again, or read the hub's last word in {REPORT}."
                ) from None
            done += sizes[number]


def _analyse(run: Run, events: Iterator[records.Record]) -> Report | None:
    job, run_id = run.manifest.job, run.manifest.run_id
    analyzer, history, last = Analyzer(job, run_id), History(), None
    for record in events:
        try:
            if isinstance(record, Presence):
                last, _ = analyzer.judge(record)
                history.note(last)
            else:
                analyzer.take(record)
        except Exception as error:  # as in the hub, it starts afresh
            analyzer = Analyzer(job, run_id)
            analyzer.notes = (f"An internal error made the analysis start afresh: {error!r}.",)
    return last and with_cleared(last, history.cleared())


def _as_of_now(report: Report, run: Run) -> Report:
    if report.state in ENDED_STATES or run.has_hub:
        return report
    note = (
        f"The recording ends at {report.generated_at} with the job not over: "
        "its hub was killed, or could write no more."
    )
    if report.state in ("healthy", "starting"):
        summary = f"it is not known how the job ended; last seen, {report.summary}"
        report = replace(report, state="unknown", summary=summary)
    return replace(report, notes=(*report.notes, note))
