"""Reads the files that other tools have left of a job, and returns the report on them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from collexport.analysis.offline import Observers
from collexport.importers import event_table, kinds, trace_to_batches
from collexport.importers.flight_recorder import merge as dumps
from collexport.importers.logs import merge as logs
from collexport.importers.profiler import merge as traces
from collexport.importers.trace import Trace
from collexport.reader_types import Progress, UnreadableInput, unknown_kind
from collexport.report import Report
from collexport.settings import Settings


def report_on(paths: Sequence[Path], settings: Settings, progress: Progress, observers: Observers) -> Report:
    """Dumps, traces or a table show the calls, and a log adds how the job ended."""
    inputs = kinds.find(paths)
    log = logs.read(inputs.logs, progress)
    try:
        trace = _read_calls(inputs, 0 if log.has_timeout else settings.hang_after_seconds, progress)
    except UnreadableInput as error:
        if not log.has_failure:
            raise
        trace, log = None, replace(log, notes=[*log.notes, f"Only the log was used, since {error}"])
    if trace is not None:
        return trace_to_batches.report(trace, log if log.has_failure else None, settings, progress, observers)
    if log.has_failure or log.ranks or any(map(logs.is_of_a_job, inputs.logs)):
        return trace_to_batches.report_on_log(paths[0].resolve().name.removesuffix(".gz"), log, settings)
    if len(paths) == 1 and paths[0].is_file():
        event_table.read(paths[0])  # If it is nearly a table, this says what is wrong with it.
    raise unknown_kind(paths[0])


def _read_calls(inputs: kinds.Inputs, hang_after_seconds: float, progress: Progress) -> Trace | None:
    """After a timeout, any wait in the dumps is a hang, whatever the dates of their files."""
    if inputs.dumps:
        return dumps.read(inputs.dumps, hang_after_seconds, progress)
    if inputs.table:
        return event_table.read(inputs.table, progress)
    return traces.read(inputs.traces, progress) if inputs.traces else None
