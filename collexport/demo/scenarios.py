"""The demo's scenarios, each with its right answer."""

from dataclasses import dataclass

from collexport.report import Report

RANKS = 4
CULPRIT = 2


@dataclass(frozen=True)
class Scenario:
    story: str
    fault: str  # a class in `faults`, which only the ranks import
    answer: list[tuple[str, tuple[int, ...], str]]  # the findings' kinds, ranks and causes

    def is_answered_by(self, report: Report) -> bool:
        found = [(finding.kind, finding.ranks, finding.cause) for finding in report.findings]
        return found == self.answer and (bool(found) or report.state == "healthy")


SCENARIOS = {
    "gc": Scenario(
        f"rank {CULPRIT} keeps many cyclic objects", "KeepsRecords", [("straggler", (CULPRIT,), "gc")]
    ),
    "rotating": Scenario(
        "each rank collects garbage on other steps", "CollectsInTurn", [("rotating", (), "gc")]
    ),
    "hang": Scenario(
        f"rank {CULPRIT} waits for a server that does not answer",
        "UploadsForEver",
        [("hang", (CULPRIT,), "blocked")],
    ),
    "mismatch": Scenario(
        f"rank {CULPRIT} once sums integers and the others floats",
        "SumsIntegers",
        [("mismatch", (CULPRIT,), "unknown")],
    ),
    "healthy": Scenario("nothing is wrong", "Fault", []),
}
