"""Checks what must hold for every report of every job, be it simulated or real."""

from contextlib import suppress

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import Tick
from collexport.recording import records
from collexport.recording.runs import Run, runs_in


def reports_of(folder):
    """Yields each report of a recorded run with its time, as far as the recording goes."""
    run = Run(folder)
    analyzer = Analyzer(run.manifest.job, run.manifest.run_id)
    for path in run.segments().values():
        with suppress(records.CutOff), path.open("rb") as file:
            for record in records.read(file):
                if isinstance(record, Tick):
                    yield record.now_ns, analyzer.tick(record).report
                else:
                    analyzer.ingest(record)


def recorded_violations(folder):
    """Checks each run that a hub has recorded in the folder, by that run's own threshold."""
    for run in runs_in(folder):
        reports = (vars(report) for _, report in reports_of(run.folder))
        yield from violations(reports, run.manifest.job.min_lost_fraction)


def violations(reports, min_lost_fraction):
    """`reports` are those of one run, in order. Each needs only `state` and `lost_fraction`."""
    has_started = False
    for number, report in enumerate(reports):
        if report["state"] == "healthy" and report["lost_fraction"] >= min_lost_fraction:
            yield f"report {number} is healthy, though {report['lost_fraction']:.1%} of the time is lost"
        if report["state"] == "starting" and has_started:
            yield f"report {number} returns to starting"
        has_started |= report["state"] != "starting"
