"""Say what has changed between two recorded runs: step time, shares, traffic, findings, nodes, versions."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from collexport.analysis.comparison import ComparedRun, are_related, compare
from collexport.analysis.finding_history import with_cleared
from collexport.analysis.run_summary import from_report, summarize
from collexport.cli import options
from collexport.cli.output import CommandError, progress_display
from collexport.export import comparison_text
from collexport.export.text import aligned, printable
from collexport.reader_types import UnreadableInput
from collexport.recording import lookup
from collexport.recording.replay import last_snapshot
from collexport.recording.runs import CLEARED, REPORT, SUMMARY, Run
from collexport.report import ENDED_STATES, SCHEMA_VERSION, timestamp


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usage = "a run's folder, a run id or a job's name; alone, it is compared with the run before it"
    parser.add_argument("before", nargs="?", metavar="RUN", help=f"{usage} (default: the newest run)")
    parser.add_argument("after", nargs="?", metavar="RUN", help="the run to compare with the first")
    parser.add_argument("--json", action="store_true", help="print the differences as JSON")


def run(arguments: argparse.Namespace) -> int:
    folder, notes = options.load_settings().recording_dir, list[str]()
    try:
        runs = _choose(arguments.before, arguments.after, Path(folder) if folder else None)
        before, after = (_load(each, notes) for each in runs)
    except UnreadableInput as error:
        raise CommandError(error) from None
    except OSError as error:
        problem = f"cannot read {error.filename} ({error.strerror})."
        raise CommandError(f"{problem} Check the path and its permissions.") from None
    if not are_related(before, after):
        raise CommandError(
            f"{runs[0]} and {runs[1]} are unrelated: their names differ, and their traffic does not show "
            "the same work. Give two runs of one job."
        )

    differences = compare(before, after)
    headline = comparison_text.headline(differences)
    about = {"before": _describe(runs[0], before), "after": _describe(runs[1], after)}
    if arguments.json:
        found = {"differences": list(map(asdict, differences)), "notes": notes}
        print(json.dumps({"schema_version": SCHEMA_VERSION, "summary": headline, **about, **found}, indent=2))
    else:
        heads = aligned([(f"{when}:", *_columns(each)) for when, each in about.items()])
        lines = [headline, "", *heads, *comparison_text.table(differences), *[""] * bool(notes), *notes]
        print("\n".join(map(printable, lines)))
    return 0


def _choose(first: str | None, second: str | None, root: Path | None) -> tuple[Run, Run]:
    """One name given twice means that job's last two runs."""
    after = lookup.find(first if second is None else second, root)
    if second is None or first == second == after.manifest.job.name:
        return lookup.previous(after), after
    before = lookup.find(first, root)
    if before.manifest.run_id == after.manifest.run_id:
        raise UnreadableInput(f"both are the same run, {after}. Give two different runs.")
    return before, after


def _load(run: Run, notes: list[str]) -> ComparedRun:
    """A run of an earlier release has no summary, and gives what its events or its report show."""
    for name, content in ((REPORT, run.report), (CLEARED, run.cleared), (SUMMARY, run.summary)):
        if content is None and (run.folder / name).exists():
            raise _damaged(run, name)
    report = with_cleared(run.report, run.cleared) if run.report and run.cleared is not None else None
    summary, which = run.summary, f"Run {run.manifest.run_id}"
    if report is None or summary is None:
        with progress_display() as progress:
            last, problem = last_snapshot(run, progress)
        if last is not None:
            report, summary = report or last.report, summary or summarize(last)
        notes += [f"{which} has no summary, and its recording is not whole: {problem}."] * bool(problem)
    if report is None:
        missing = run.folder / (CLEARED if run.report else REPORT)
        raise UnreadableInput(f"{missing} is missing, and so are the events. Copy the run's folder again.")
    if summary is None:
        try:
            summary = from_report(report)
        except ValueError:
            raise _damaged(run, REPORT) from None
        notes.append(f"{which} has neither a summary nor events, so only its last report was used.")
    if summary.steps and not summary.steps.is_counted:
        notes.append(f"{which} has counted no steps, so they are inferred from the rhythm of its calls.")
    return ComparedRun(report, summary)


def _damaged(run: Run, name: str) -> UnreadableInput:
    return UnreadableInput(f"{run.folder / name} is damaged. Copy the run's folder again.")


def _describe(run: Run, compared: ComparedRun) -> dict[str, str | int | None]:
    steps, state = compared.summary.steps, compared.report.state
    return {
        "job": run.manifest.job.name,
        "run_id": run.manifest.run_id,
        "began": timestamp(run.manifest.began),
        "state": state if state in ENDED_STATES else "running" if run.has_hub else "unknown",
        "steps": steps.count if steps else None,
        "folder": str(run.folder),
    }


def _columns(about: dict[str, str | int | None]) -> list[str]:
    steps = "no steps" if about["steps"] is None else f"{about['steps']:,} steps"
    return [f"{about['job']} (run {about['run_id']})", str(about["began"]), str(about["state"]), steps]
