"""Describes a rank's own work with the samples and GC pauses that a live rank would have sent."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from collexport.importers.profiler.events import HostWork
from collexport.importers.profiler.rank_trace import HOST_WORK, RankTrace
from collexport.protocol.events import GENERATIONS, MILLISECOND_NS, Activity, Pause, Sample, ThreadMoment

# A trace does not tell a collection's generation. Only a full one takes this long.
FULL_COLLECTION_NS = 5 * MILLISECOND_NS

_Period = tuple[int, int]


def pauses_of(trace: RankTrace, offset_ns: int) -> list[Pause]:
    return [
        Pause(
            begin + offset_ns,
            end + offset_ns,
            GENERATIONS[-1 if end - begin >= FULL_COLLECTION_NS else 0],
            None,
        )
        for begin, end in _pauses(trace)
    ]


def samples_of(
    trace: RankTrace, cuts_ns: Iterable[int], waits: Iterable[_Period], offset_ns: int
) -> list[Sample]:
    """No sample spans one of `cuts_ns`, the times of the rank's events. Its waits and pauses get none."""
    periods = {kind: _merged(trace.host_work[kind]) for kind in HOST_WORK if kind != "gc"}
    left_out, cuts = _merged([*waits, *_pauses(trace)]), sorted(cuts_ns)
    edges = (ns for own in (left_out, *periods.values()) for period in own for ns in period)
    samples = list[Sample]()
    for begin_ns, end_ns in pairwise(sorted({*cuts, *(ns for ns in edges if cuts[0] < ns < cuts[-1])})):
        if not _holds(left_out, begin_ns):
            kind = next((kind for kind, own in reversed(periods.items()) if _holds(own, begin_ns)), None)
            busy_ns = trace.busy.total_ns(begin_ns, end_ns)
            samples += _samples(
                begin_ns + offset_ns, end_ns + offset_ns, busy_ns, kind, trace.timing == "device"
            )
    return samples


def _samples(
    begin_ns: int, end_ns: int, busy_ns: int, kind: HostWork | None, is_on_device: bool
) -> Iterator[Sample]:
    """A busy GPU hides whatever its host does. Of the time in which no event shows, nothing is known."""
    middle_ns = begin_ns + busy_ns * (is_on_device or kind is None)
    activity: Activity | None = None
    if kind not in (None, "sleep", "gc"):
        activity = "data_loading" if kind == "loader_queue" else kind
    parts: list[tuple[int, int, ThreadMoment | None, Activity | None]] = [
        (begin_ns, middle_ns, "device" if is_on_device else "running", None),
        (middle_ns, end_ns, kind and "asleep", activity),
    ]
    for since_ns, until_ns, state, doing in parts:
        if (length_ns := until_ns - since_ns) > 1:
            # A sample counts for the moment at which it ends, which must lie within the period.
            sample = Sample(since_ns, until_ns - 1, True, length_ns * (state == "running"), 0, 0, doing, None)
            share, is_queued = float(state == "device"), doing is not None and kind == "loader_queue"
            yield sample._replace(
                device_share=share, waits_for_queue=is_queued, weight_ns=length_ns, state=state
            )


def _pauses(trace: RankTrace) -> list[_Period]:
    """A GPU goes on with its queue at first, so only the rest of a pause counts."""
    hides = trace.timing == "device"
    pauses = [
        (begin + hides * trace.busy.total_ns(begin, end), end)
        for begin, end in _merged(trace.host_work["gc"])
    ]
    return [(begin, end) for begin, end in pauses if begin < end]


def _merged(periods: Iterable[_Period]) -> list[_Period]:
    merged: list[_Period] = []
    for begin_ns, end_ns in sorted(periods):
        if merged and begin_ns <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end_ns, merged[-1][1])
        elif begin_ns < end_ns:
            merged.append((begin_ns, end_ns))
    return merged


def _holds(periods: Sequence[_Period], time_ns: int) -> bool:
    count = bisect_right(periods, time_ns, key=lambda period: period[0])
    return count > 0 and time_ns < periods[count - 1][1]
