"""Runs full garbage collections at the same step on all ranks, so that the job waits for them only once."""

import gc
import mmap
import os
import sys
from contextlib import suppress

from collexport.probe.integrations.import_hook import after_import
from collexport.probe.sampling import gc_monitor
from collexport.probe.steps import OptimizerSteps
from collexport.protocol.events import PLANNED_GC_MAX_OBJECTS

# A few cycles can hold large tensors. So a rank also collects off schedule if its memory has grown by this
# much. The host's must also have grown by half, whereas a GPU seldom has that much to spare.
MAX_GROWTH_BYTES = 512 * 2**20
# Python 3.12 starts with a few hundred frozen objects of its own.
FROZEN_BY_PYTHON = 1000
_HAS_YOUNG_COLLECTIONS = gc_monitor.AUTOMATIC_FULL == gc_monitor.FULL

_current: list["PlannedGc"] = []


class PlannedGc:
    """The handle that `planned_gc` returns."""

    def __init__(self, every: int, manual: bool) -> None:
        self._every = every
        self._manual = manual
        self._steps = 0
        # Unfreezing is all or nothing, so a heap that the job has frozen itself is left to the job.
        self._freezes = gc.get_freeze_count() < FROZEN_BY_PYTHON
        self._optimizers: OptimizerSteps | None = None
        self._is_suspended = False
        self._gpu_limits: dict[int, int] = {}  # in bytes, for each GPU that the job uses

        self._collect(whole_heap=True)
        self._activate()
        _current.append(self)
        if not manual:
            after_import("torch", self._watch_optimizers)

    def step(self) -> None:
        """With `manual=True`, call this once in each step, on all ranks. Otherwise it does nothing."""
        if self._manual:
            self._count_step()

    def close(self) -> None:
        """Put the collector back as it was."""
        if self not in _current:
            return
        _current.clear()
        self._suspend()
        if self._optimizers is not None:
            self._optimizers.remove()
        if self._freezes:
            gc.unfreeze()

    def _activate(self) -> None:
        young, middle, full = self._thresholds = gc.get_threshold()
        # The collector itself keeps the bound on objects, so that it holds even if no step ever comes.
        if _HAS_YOUNG_COLLECTIONS:
            gc.set_threshold(young, middle, max(full, PLANNED_GC_MAX_OBJECTS // max(1, young * (middle + 1))))
        elif young:  # With 0, the job has switched the collector off.
            gc.set_threshold(max(young, PLANNED_GC_MAX_OBJECTS))
        gc_monitor.planned_every[:] = [self._every]
        self._is_suspended = False

    def _suspend(self) -> None:
        if not self._is_suspended:
            self._is_suspended = True
            gc_monitor.planned_every.clear()
            if _HAS_YOUNG_COLLECTIONS:
                gc.set_threshold(*gc.get_threshold()[:2], self._thresholds[2])
            else:
                gc.set_threshold(self._thresholds[0])

    def _watch_optimizers(self) -> None:
        if self in _current:
            self._optimizers = OptimizerSteps(self._count_step)

    def _count_step(self) -> None:
        if self not in _current:
            return
        if self._is_suspended:
            self._activate()
        self._steps += 1
        # Only after the first step do the model, the optimizer's state and the loader all exist.
        if self._steps == 1 or _resident_bytes() > self._limit_bytes:
            self._collect(whole_heap=True)
        elif self._steps % self._every == 0 or self._has_gpu_grown():
            self._collect(whole_heap=False)

    def _has_gpu_grown(self) -> bool:
        return any(_gpu_bytes(gpu) > limit for gpu, limit in self._gpu_limits.items())

    def _collect(self, whole_heap: bool) -> None:
        """Collects the frozen objects too if that is asked for, or if they may be what fills a GPU."""
        if not (whole_heap and self._freezes):
            gc.collect()
        if self._freezes and (whole_heap or self._has_gpu_grown()):
            gc.unfreeze()
            gc.collect()
            gc.freeze()
        resident = _resident_bytes()
        self._limit_bytes = resident + max(MAX_GROWTH_BYTES, resident // 2)
        # A GPU's limit never falls, or batches of varying sizes would pass it again after each collection.
        for gpu in range(_gpu_count()):
            if used := _gpu_bytes(gpu):
                self._gpu_limits[gpu] = max(used + MAX_GROWTH_BYTES, self._gpu_limits.get(gpu, 0))


def planned_gc(every: int = 50, *, manual: bool = False) -> PlannedGc:
    """Replace automatic full collections by one after each `every` optimizer steps.

    Call it at the same point on all ranks; it does not communicate and needs no `enable()`. With
    `manual=True` it counts calls of the handle's `step()` instead. A later call replaces this one.
    """
    if isinstance(every, bool) or not isinstance(every, int):
        raise TypeError(f"every must be a whole number of steps, such as 50, not {every!r}")
    if every < 1:
        raise ValueError(f"every must be 1 or more, not {every}. To end planned collections, call close().")
    for earlier in _current[:]:
        earlier.close()
    return PlannedGc(every, manual)


def _resident_bytes() -> int:
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(256).split()[1]) * mmap.PAGESIZE
    return 0


def _gpu_count() -> int:
    """Returns 0 until the job itself has initialised CUDA, and in a forked child."""
    with suppress(KeyError, AttributeError):  # torch is not imported, or only half
        if (cuda := sys.modules["torch.cuda"]).is_initialized():
            return int(cuda.device_count())
    return 0


def _gpu_bytes(gpu: int) -> int:
    """Returns what tensors take up. The allocator keeps that count, so the GPU is not asked."""
    with suppress(KeyError, RuntimeError):  # A pluggable allocator has no statistics.
        stats = sys.modules["torch.cuda"].memory_stats_as_nested_dict(gpu)
        return int(stats["allocated_bytes"]["all"]["current"])
    return 0


def _after_fork() -> None:
    """Suspends the schedule until the child's first step, which a data loader's worker never takes.

    The heap that such a worker inherits thus stays frozen, and shared with its parent.
    """
    for plan in _current:
        plan._suspend()


os.register_at_fork(after_in_child=_after_fork)
