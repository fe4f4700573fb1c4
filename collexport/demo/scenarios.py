"""The faults that the demo can plant, each with its right answer."""

import gc
import time
from collections import deque
from dataclasses import dataclass

import collexport
from collexport.report import Report

RANKS = 4
CULPRIT = 2
FAULTY_STEP = 20


class Fault:
    """Called once in each step of each rank. This one does nothing."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def log_step(self, step: int) -> None:
        pass

    def metrics(self, step: int) -> list[float] | list[int]:
        """What the rank adds to the job's sums."""
        return [0.5, 0.25]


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


class UploadsForEver(Fault):
    def log_step(self, step: int) -> None:
        if self.rank == CULPRIT and step == FAULTY_STEP:
            self.upload_metrics()

    def upload_metrics(self) -> None:
        while not collexport.status().findings:  # the demo must end, so the server answers once we are found
            time.sleep(1.5)


class SumsIntegers(Fault):
    """Integers and floats of equal size: gloo adds up their bits and reports no error."""

    def metrics(self, step: int) -> list[float] | list[int]:
        return [1, 0] if self.rank == CULPRIT and step == FAULTY_STEP else super().metrics(step)


@dataclass(frozen=True)
class Scenario:
    story: str
    fault: type[Fault]
    answer: list[tuple[str, tuple[int, ...], str]]  # the findings' kinds, ranks and causes

    def is_answered_by(self, report: Report) -> bool:
        found = [(finding.kind, finding.ranks, finding.cause) for finding in report.findings]
        return found == self.answer and (bool(found) or report.state == "healthy")


SCENARIOS = {
    "gc": Scenario(
        f"rank {CULPRIT} keeps many cyclic objects", KeepsRecords, [("straggler", (CULPRIT,), "gc")]
    ),
    "rotating": Scenario(
        "each rank collects garbage on other steps", CollectsInTurn, [("rotating", (), "gc")]
    ),
    "hang": Scenario(
        f"rank {CULPRIT} waits for a server that does not answer",
        UploadsForEver,
        [("hang", (CULPRIT,), "blocked")],
    ),
    "mismatch": Scenario(
        f"rank {CULPRIT} once sums integers and the others floats",
        SumsIntegers,
        [("mismatch", (CULPRIT,), "unknown")],
    ),
    "healthy": Scenario("nothing is wrong", Fault, []),
}
