"""Reads the traces side by side, each in a process, and chooses those that cover the same steps."""

import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, MutableSequence, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from collexport.importers.profiler import rank_trace
from collexport.importers.profiler.rank_trace import RankTrace
from collexport.importers.text_file import checked_size
from collexport.importers.trace import MAX_CALLS
from collexport.reader_types import Progress, UnreadableInput

MAX_FILES = 16_384
# Fewer bytes than this, which may be packed to a twentieth, are read before other processes would start.
MIN_PARALLEL_BYTES = 2**20
PROGRESS_SECONDS = 0.2

_positions: MutableSequence[int] = []  # in a worker: how far each file has been read, in shared memory


def read_all(paths: Sequence[Path], progress: Progress) -> list[RankTrace]:
    if len(paths) > MAX_FILES:
        raise UnreadableInput(
            f"there are {len(paths):,} traces, and the limit is {MAX_FILES:,}. Give fewer ranks."
        )
    total = max(1, sum(map(checked_size, paths)))
    positions: Any = multiprocessing.RawArray("q", len(paths))
    traces, calls = list[RankTrace](), 0

    def show() -> None:
        progress("reading", sum(positions) / total)

    def add(trace: RankTrace) -> None:
        nonlocal calls
        traces.append(trace)
        if (calls := calls + len(trace.calls)) > MAX_CALLS:
            raise rank_trace.too_many_calls(trace.path.parent)

    if len(paths) == 1 or total < MIN_PARALLEL_BYTES:
        for number, path in enumerate(paths):
            add(_read(number, path, positions, show))
        return traces
    # A fork has the modules loaded already.
    workers, context = min(len(paths), len(os.sched_getaffinity(0))), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _share, (positions,))
    try:
        for future in [pool.submit(_read, number, path) for number, path in enumerate(paths)]:
            while not wait([future], PROGRESS_SECONDS).done:
                show()
            add(future.result())
    except BrokenProcessPool:  # The kernel kills a process when the memory runs out.
        raise MemoryError from None
    finally:
        positions[:] = [-1] * len(paths)  # which tells the workers to give up
        pool.shutdown(cancel_futures=True)
    return traces


def _share(positions: MutableSequence[int]) -> None:
    global _positions
    _positions = positions


def _read(
    number: int,
    path: Path,
    positions: MutableSequence[int] | None = None,
    show: Callable[[], None] = lambda: None,
) -> RankTrace:
    shared = positions or _positions

    def on_read(position: int) -> None:
        if shared[number] < 0:
            raise InterruptedError
        shared[number] = position
        show()

    return rank_trace.read(path, on_read)


def of_one_cycle(traces: Sequence[RankTrace]) -> dict[int, RankTrace]:
    """A profiler's schedule may repeat. Returns the latest traces whose steps most ranks have."""
    by_step = defaultdict[int | None, dict[int, RankTrace]](dict)
    newest: dict[int, RankTrace] = {}
    for trace in sorted(traces, key=lambda trace: trace.origin_ns):
        if trace.rank is not None:
            newest[trace.rank] = trace
            for number in trace.steps or [None]:
                by_step[number][trace.rank] = trace
    cycles = by_step.values()
    return newest | max(
        cycles, key=lambda own: (len(own), min(t.origin_ns for t in own.values())), default={}
    )
