"""Replays the recordings of real jobs that `accuracy real --keep` has stored, and scores their reports."""

import json
from pathlib import Path

from benchmarks.scores import Outcome, predicted
from collexport.protocol.events import SECOND_NS
from tests.invariants import reports_of

STORED = Path(__file__).parent / "recordings"
FAULTY, HEALTHY = (sorted(STORED.glob(f"{kind}-*")) for kind in ("faulty", "healthy"))


def faulty(number):
    return replay(FAULTY[number])


def healthy(number):
    return replay(HEALTHY[number])


def replay(folder):
    truth = json.loads((folder / "truth.json").read_text())
    expected = {(kind, tuple(ranks), cause) for kind, ranks, cause in truth["expected"]}
    reports = list(reports_of(folder))
    watched = [
        (ns - truth["began_ns"], r) for ns, r in reports if truth["began_ns"] < ns <= truth["ended_ns"]
    ]
    (seconds_ns, last), first_ns = watched[-1], next((ns for ns, report in watched if report.findings), None)
    return Outcome(
        truth["fault"],
        truth["job"],
        expected,
        ever_found={(f.kind, f.ranks, f.cause) for _, report in reports for f in report.findings},
        last_found={(f.kind, f.ranks, f.cause) for f in last.findings},
        seconds=seconds_ns / SECOND_NS,
        state=last.state,
        delay_seconds=first_ns and first_ns / SECOND_NS,
        predicted=predicted(last.to_dict(), expected),
        gained=truth["gained"],
    )
