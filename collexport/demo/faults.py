"""The faults that the demo can plant."""

import gc
import time
from collections import deque

import collexport
from collexport.demo.scenarios import CULPRIT, RANKS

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
