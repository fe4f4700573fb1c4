"""The demo's scenarios, each with its right answer."""

from dataclasses import dataclass

from collexport.report import Cause, Kind, Report

RANKS = 4
CULPRIT = 2


@dataclass(frozen=True)
class Scenario:
    story: str
    fault: str  # a class in `faults`, which only the ranks import
    answer: tuple[Kind, tuple[int, ...], Cause] | None
    seconds: float = 0.04  # the fault's size

    def is_answered_by(self, report: Report) -> bool:
        found = [(finding.kind, finding.ranks, finding.cause) for finding in report.findings]
        return found == [self.answer] if self.answer else not found and report.state == "healthy"


def _straggler(story: str, fault: str, cause: Cause) -> Scenario:
    return Scenario(f"rank {CULPRIT} {story}", fault, ("straggler", (CULPRIT,), cause))


SCENARIOS = {
    "gc": _straggler("keeps many cyclic objects", "KeepsAGraph", "gc"),
    "rotating": Scenario(
        "each rank collects garbage on other steps", "CollectsInTurn", ("rotating", (), "gc")
    ),
    "loader": _straggler("has a slow DataLoader", "ReadsSlowly", "data_loading"),
    "upload": _straggler("uploads metrics every few steps", "Uploads", "blocked"),
    "gil": _straggler("has a thread that holds the GIL", "SharesTheGil", "gil_contention"),
    "threads": _straggler("has far more OpenMP threads than cores", "HasTooManyThreads", "cpu_starved"),
    "compile": _straggler("recompiles again and again", "Recompiles", "compiling"),
    "checkpoint": _straggler("saves a checkpoint every few steps", "Checkpoints", "checkpoint"),
    "compute": _straggler("computes statistics in each step", "Computes", "compute"),
    "uneven": Scenario(
        "a different rank has the longest batch in each step", "HasUnevenBatches", ("rotating", (), "compute")
    ),
    "link": Scenario(
        f"rank {CULPRIT}'s link becomes slow", "LosesBandwidth", ("slow_transfer", (), "unknown"), seconds=0.5
    ),
    "hang": Scenario(
        f"rank {CULPRIT} waits for a server that does not answer",
        "UploadsForEver",
        ("hang", (CULPRIT,), "blocked"),
    ),
    "mismatch": Scenario(
        f"rank {CULPRIT} once sums integers and the others floats",
        "SumsIntegers",
        ("mismatch", (CULPRIT,), "unknown"),
    ),
    "healthy": Scenario("nothing is wrong", "Fault", None),
}
