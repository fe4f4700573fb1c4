"""The faults that the demo can plant, each with its right answer."""

import gc
from collections import deque
from dataclasses import dataclass

from collexport.report import Report

RANKS = 4
CULPRIT = 2


class Fault:
    """Called once in each step of each rank. This one does nothing."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def log_step(self, step: int) -> None:
        pass


class _Record:
    def __init__(self) -> None:
        self.children = [self]


class KeepsRecords(Fault):
    """Nobody calls the collector: it runs by itself, and each full run must look at all the records."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.history: deque[list[_Record]] = deque(maxlen=40)

    def log_step(self, step: int) -> None:
        if self.rank == CULPRIT:
            self.history.append([_Record() for _ in range(15_000)])


class CollectsInTurn(Fault):
    def log_step(self, step: int) -> None:
        if step % (2 * RANKS) == 2 * self.rank:
            gc.collect()


@dataclass(frozen=True)
class Scenario:
    story: str
    fault: type[Fault]
    answer: list[tuple[str, tuple[int, ...], str]]  # the findings' kinds, ranks and causes

    def is_answered_by(self, report: Report) -> bool:
        found = [(finding.kind, finding.ranks, finding.cause) for finding in report.findings]
        return found == self.answer and report.state in ("healthy", "degraded")


SCENARIOS = {
    "gc": Scenario(
        f"rank {CULPRIT} keeps many cyclic objects", KeepsRecords, [("straggler", (CULPRIT,), "gc")]
    ),
    "rotating": Scenario(
        "each rank collects garbage on other steps", CollectsInTurn, [("rotating", (), "gc")]
    ),
    "healthy": Scenario("nothing is wrong", Fault, []),
}
