"""How often a job should collect its garbage, and where to set that."""

from typing import NamedTuple

from collexport.events import GENERATIONS, PLANNED_GC_MAX_OBJECTS, SECOND_NS, Batch

# The share of its time that a job should spend on planned collections.
AFFORDABLE_SHARE = 0.01
INTERVALS = (10, 20, 50, 100, 200, 500, 1000)
DEFAULT_INTERVAL = 50


class Pace(NamedTuple):
    """Of one rank."""

    step_ns: int  # 0 if it is not known
    young_collections_per_second: float


def interval(pause_seconds: float, pace: Pace, latest: Batch) -> int:
    """In steps: long enough to be cheap, and short enough that no rank has to collect out of turn."""
    if not pace.step_ns:
        return DEFAULT_INTERVAL
    step_seconds = pace.step_ns / SECOND_NS
    objects_per_step = pace.young_collections_per_second * (latest.gc_threshold or 0) * step_seconds
    possible = [n for n in INTERVALS if 1.5 * n * objects_per_step < PLANNED_GC_MAX_OBJECTS] or [INTERVALS[0]]
    return next((n for n in possible if pause_seconds < AFFORDABLE_SHARE * n * step_seconds), possible[-1])


def remedy(every: int, latest: Batch, generation: int, is_straggler: bool) -> str:
    fewer = "; and keep fewer Python objects alive on this rank." if is_straggler else "."
    if generation != GENERATIONS[-1] and latest.gc_threshold != 0:
        return (
            "These are collections of young objects, which planned_gc leaves on. Make fewer lasting Python "
            "objects in each step, or let them run more rarely with gc.set_threshold(100_000)."
        )
    if latest.gc_planned_every is not None:
        return (
            f"planned_gc(every={latest.gc_planned_every}) is in force. Call it at the same point on all "
            f"ranks, take out any other gc.collect(), and try every={every}{fewer}"
        )
    if latest.gc_threshold == 0:
        return (
            "Automatic collection is already off, so the job itself calls gc.collect(). Have all ranks do "
            f"that at the same step, every {every} steps or so: torchtitan's --training.gc_freq and "
            f"Megatron's --manual-gc-interval set this{fewer}"
        )
    return f"Collect on all ranks at the same step, with collexport.planned_gc(every={every}){fewer}"
