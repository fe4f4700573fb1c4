"""The demo's scenarios, each with the finding that it should produce."""

from dataclasses import dataclass

from collexport.report import Cause, Kind, Report

RANKS = 4
FAULTY_RANK = 2


@dataclass(frozen=True)
class DemoScenario:
    description: str
    fault: str  # This names a class in `faults`, a module that only the ranks import.
    expected: tuple[Kind, tuple[int, ...], Cause] | None
    seconds: float = 0.04  # The fault delays each step by about this long.
    remedy: str = ""  # The finding's remedy must have these words.

    def matches(self, report: Report) -> bool:
        found = [(finding.kind, finding.ranks, finding.cause) for finding in report.findings]
        if self.expected is None:
            return not found and report.state == "healthy"
        return found == [self.expected] and self.remedy in report.findings[0].remedy


def _one_rank(description: str, fault: str, cause: Cause, kind: Kind = "straggler") -> DemoScenario:
    return DemoScenario(f"rank {FAULTY_RANK} {description}", fault, (kind, (FAULTY_RANK,), cause))


SCENARIOS = {
    "gc": _one_rank("keeps many cyclic objects", "KeepsAGraph", "gc"),
    "rotating": DemoScenario(
        "each rank collects garbage on other steps", "CollectsInTurn", ("rotating", (), "gc")
    ),
    "loader": _one_rank("has a slow DataLoader", "ReadsSlowly", "data_loading"),
    "upload": _one_rank("uploads metrics every few steps", "Uploads", "blocked"),
    "gil": _one_rank("has a thread that holds the GIL", "SharesTheGil", "gil_contention"),
    "threads": _one_rank("has far more OpenMP threads than cores", "HasTooManyThreads", "cpu_starved"),
    "compile": _one_rank("recompiles again and again", "Recompiles", "compiling"),
    "checkpoint": _one_rank("saves a checkpoint every few steps", "Checkpoints", "checkpoint"),
    "compute": _one_rank("computes statistics in each step", "Computes", "compute"),
    "uneven": DemoScenario(
        "a different rank has the longest batch in each step", "HasUnevenBatches", ("rotating", (), "compute")
    ),
    "link": DemoScenario(
        f"rank {FAULTY_RANK}'s link becomes slow",
        "LosesBandwidth",
        ("slow_transfer", (), "unknown"),
        seconds=0.5,
    ),
    "bottleneck": DemoScenario(
        "all ranks have slow DataLoaders",
        "AllReadSlowly",
        ("bottleneck", (), "data_loading"),
        remedy="num_workers",
    ),
    "epochs": DemoScenario(
        "the DataLoaders' workers start again for each epoch",
        "RestartsWorkers",
        ("bottleneck", (), "data_loading"),
        remedy="persistent_workers",
    ),
    "slowdown": DemoScenario(
        "a server that all ranks log to becomes slow",
        "LogsToASlowingServer",
        ("slowdown", (), "blocked"),
        seconds=0.08,
    ),
    "hang": _one_rank("waits for a server that does not answer", "UploadsForEver", "blocked", "hang"),
    "mismatch": _one_rank("once sums integers and the others floats", "SumsIntegers", "unknown", "mismatch"),
    "healthy": DemoScenario("nothing is wrong", "Fault", None),
}
