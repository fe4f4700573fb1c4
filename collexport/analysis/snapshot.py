"""Holds what the analysis knows after a tick. Every exporter reads this and nothing else."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from collexport.analysis.counters import Counters
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.report import Report


@dataclass(frozen=True)
class Snapshot:
    """The counters, the steps and the history are shared with the analyzer, as they are costly to copy."""

    report: Report
    collectives: Sequence[Collective]  # those whose analysis has ended since the previous snapshot
    counters: Counters
    steps: StepAnalysis
    caused_delay_ns: Mapping[tuple[int, str], int]  # by rank and cause
    probe_errors: int
    lost_time: LostTimeHistory | None
    downsampling_note: str | None
    wants_stacks: bool
    densely_sampled: Collection[int]  # the ranks that should sample themselves often
