"""The errors that ranks' probes have contained, and what the report lacks for them."""

from collexport.analysis.rank_names import rank_list
from collexport.analysis.stuck.phrases import sides
from collexport.events import Batch


class ProbeErrors:
    def __init__(self) -> None:
        self._counts: dict[int, dict[str, int]] = {}  # by rank and stage

    @property
    def total(self) -> int:
        return sum(sum(counts.values()) for counts in self._counts.values())

    def add(self, batch: Batch) -> None:
        if batch.errors:
            self._counts[batch.source.rank] = dict(batch.errors)

    def notes(self) -> list[str]:
        stages = {rank: " and ".join(counts) for rank, counts in self._counts.items()}
        return [
            f"On {rank_list(ranks)}, monitoring goes on without {names}: the job's log has the error."
            for names, ranks in sides(stages)
        ]
