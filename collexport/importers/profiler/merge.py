"""Merges the profiler traces of all ranks into one Trace."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, dropwhile
from pathlib import Path

from collexport.analysis.rank_names import rank_list
from collexport.importers.profiler import files, matching, samples, waits
from collexport.importers.profiler.calls import Call
from collexport.importers.profiler.matching import Matching
from collexport.importers.profiler.rank_trace import RankTrace
from collexport.importers.trace import BOUNDS, RankProfile, Row, Trace, Wait, group_label
from collexport.protocol.events import NO_BACKWARD, NO_PEER, SECOND_NS, Group, Operation, StepEnd
from collexport.reader_types import Progress, UnreadableInput, no_progress

MAX_NAMED_FILES = 3
# With a smaller share of the calls matched, the traces are not of one program, or not of the same steps.
MIN_MATCHED_SHARE = 0.5
_FIRST_NS = 10**9 * SECOND_NS  # all times are moved here, since the analysis takes them to be positive
_ONLY_HOSTS = "the traces have no GPU kernels, so a slow GPU could go unseen: add ProfilerActivity.CUDA"

_Traces = Mapping[int, RankTrace]


def read(paths: Sequence[Path], progress: Progress = no_progress) -> Trace:
    every = files.read_all(paths, progress)
    has_kernels = any(trace.timing == "device" for trace in every)
    # The kernels come last in a file, and without them a rank's times would mean something else.
    usable = [t for t in every if not t.is_cut_off or (t.calls and (t.timing == "device" or not has_kernels))]
    if not usable:
        raise UnreadableInput(
            f"{paths[0]} is cut off or damaged before its first call. Copy the traces again."
        )
    traces = dict(sorted(files.of_one_cycle(usable).items())) or {0: usable[0]}
    size = max(max(traces) + 1, *(trace.world_size for trace in traces.values()))
    found = matching.match(traces)
    if doubt := _why_incomparable(traces, found, len(usable)):
        found = Matching([], {rank: -_first_ns(trace) for rank, trace in traces.items()}, set())
    cut = [trace.path.name for trace in every if trace.is_cut_off]
    left_out = len(usable) - len(traces)
    builder = _TraceBuilder(traces, found, size)
    return Trace(
        name=Path(os.path.commonpath([trace.path.resolve().parent for trace in traces.values()])).name,
        capture="profiler",
        world_size=size,
        rows=builder.rows,
        groups=builder.groups,
        is_timed=True,
        profiles=builder.profiles,
        step_ends=builder.step_ends,
        doubt=doubt,
        blind_spot=_ONLY_HOSTS * any(trace.timing == "enqueue" for trace in traces.values()),
        truncation_note=f"Cut off or damaged: {', '.join(cut[:MAX_NAMED_FILES])}." if cut else None,
        notes=[f"{left_out} other traces, of earlier steps or of no known rank, were left out."]
        * bool(left_out),
    )


def _why_incomparable(traces: _Traces, found: Matching, files_read: int) -> str:
    if all(trace.rank is None for trace in traces.values()) and files_read > 1:
        return "the traces do not tell their ranks: put `rank` and its number into each file's name"
    if len(traces) == 1:
        return "only one rank has a trace, so there is nothing to compare: give the folder with those of all"
    if len({trace.world_size for trace in traces.values()} - {0}) > 1:
        return "the traces are of different jobs, and so there is nothing to compare: give those of one"
    if idle := [rank for rank, trace in traces.items() if not trace.calls]:
        return f"the trace of {rank_list(idle)} has no collective, so the ranks cannot be compared"
    if len({trace.timing for trace in traces.values()}) > 1:
        return "only some of the traces have GPU kernels, so the ranks cannot be compared"
    matched = sum(len(own) for channel in found.channels for own in channel.collectives if len(own) > 1)
    if matched <= MIN_MATCHED_SHARE * (sum(len(trace.calls) for trace in traces.values()) - len(found.edges)):
        return (
            "the ranks' calls cannot be matched: they differ in their order or their steps, "
            "or the traces do not name their groups and peers"
        )
    return ""


def _first_ns(trace: RankTrace) -> int:
    return min(
        [*(step.begin_ns for step in trace.steps.values()), *(c.start_ns for c in trace.calls)], default=0
    )


class _TraceBuilder:
    """Each rank gets a call on the group BOUNDS at either end, so that its first and last work count too."""

    def __init__(self, traces: _Traces, found: Matching, size: int) -> None:
        self.groups = {BOUNDS: Group(0, BOUNDS, BOUNDS, tuple(traces))}
        self.rows: dict[int, list[Row]] = {}
        self.profiles: dict[int, RankProfile] = {}
        self._traces, self._size = traces, size
        self._numbers: dict[Call, tuple[str, int]] = {}  # the group and the sequence number
        for channel in found.channels:
            self._add_channel(channel)
        self._calls = {rank: _without_edges(trace.calls, found.edges) for rank, trace in traces.items()}
        self._steps = sorted(set.intersection(*(set(trace.steps) for trace in traces.values())))
        self._bounds = self._bounds_ns()
        first_ns = min(self._bounds[rank][0] + found.offsets_ns[rank] for rank in traces)
        self._offsets_ns = {rank: ns - first_ns + _FIRST_NS for rank, ns in found.offsets_ns.items()}

        ranks = {r: waits.RankWaits(trace, self._calls[r], self._bounds[r][1]) for r, trace in traces.items()}
        waits.agree_on_points((own for channel in found.channels for own in channel.collectives), ranks)
        for rank, own in ranks.items():
            self._add_rank(rank, own.waits())
        self.step_ends = self._step_ends()

    def _add_channel(self, channel: matching.Channel) -> None:
        """A message's key has its two ranks after the group's."""
        key = channel.key.rpartition("/(")[0] or channel.key
        members = {*channel.collectives[0], *(self.groups[key].ranks or () if key in self.groups else ())}
        index = self.groups[key].index_on_rank if key in self.groups else len(self.groups)
        self.groups[key] = Group(index, key, group_label(channel.description), tuple(sorted(members)))
        for number, collective in enumerate(channel.collectives):
            self._numbers.update(dict.fromkeys(collective.values(), (key, number)))

    def _bounds_ns(self) -> dict[int, tuple[int, int]]:
        """Where some rank's calls were left out, the work that lies beyond the others is not alike."""
        pairs = [(own, self._traces[rank].calls) for rank, own in self._calls.items()]
        has_start, has_end = (
            all(own[part] == every[part] for own, every in pairs) for part in (slice(1), slice(-1, None))
        )
        bounds = {}
        for rank, calls in self._calls.items():
            # Calls on several streams may start in another order than they were issued in.
            for call, start_ns in zip(
                reversed(calls), accumulate((c.start_ns for c in reversed(calls)), min), strict=True
            ):
                call.start_ns = start_ns
            steps = [self._traces[rank].steps[number] for number in self._steps]
            begins_ns = [call.start_ns for call in calls[:1]] + [
                step.begin_ns for step in steps if has_start or not calls
            ]
            ends_ns = [call.end_ns for call in calls] + [
                step.end_ns for step in steps if has_end or not calls
            ]
            bounds[rank] = min(begins_ns, default=0) - 1, max(ends_ns, default=0) + 1
        return bounds

    def _add_rank(self, rank: int, waited: Mapping[Call, Wait]) -> None:
        trace, offset_ns, (begin_ns, end_ns) = self._traces[rank], self._offsets_ns[rank], self._bounds[rank]
        begins_ns = sorted(trace.steps[number].begin_ns for number in self._steps)
        rows = [Row(begin_ns + offset_ns, BOUNDS, Operation.OTHER, 0, NO_PEER, begin_ns + offset_ns)]
        for index, call in enumerate(self._calls[rank]):
            group, number = self._numbers.get(call) or (self._unmatched_group(rank), index)
            peer = call.peer if call in self._numbers and call.peer is not None else NO_PEER
            step = max(1, bisect_right(begins_ns, call.issued_ns)) if begins_ns else NO_BACKWARD
            wait = Wait(waited[call].after + 1, waited[call].time_ns + offset_ns)
            start_ns, call_end_ns = call.start_ns + offset_ns, call.end_ns + offset_ns
            rows.append(
                Row(start_ns, group, call.operation, number, peer, call_end_ns, None, call.nbytes, step, wait)
            )
        closing = Row(
            end_ns + offset_ns, BOUNDS, Operation.OTHER, 1, NO_PEER, end_ns + offset_ns, step=rows[-1].step
        )
        self.rows[rank] = [*rows, closing]
        periods = [(wait.time_ns, call.end_ns) for call, wait in waited.items()]
        cuts_ns = [
            begin_ns,
            end_ns,
            *(call.start_ns for call in waited),
            *(time_ns for time_ns, _ in periods),
        ]
        self.profiles[rank] = RankProfile(
            host=trace.host,
            is_on_device=trace.timing == "device",
            samples=samples.samples_of(trace, cuts_ns, periods, offset_ns),
            pauses=samples.pauses_of(trace, offset_ns),
        )

    def _unmatched_group(self, rank: int) -> str:
        """This group has a member that never comes, so the rank is seen to wait without a culprit."""
        key = f"unmatched on {rank}"
        self.groups.setdefault(key, Group(len(self.groups), key, "other", (rank, self._size)))
        return key

    def _step_ends(self) -> list[StepEnd]:
        """Steps are on the host's clock. They are moved by as much as the last rank or GPU is behind that."""
        if not self._steps:
            return []
        rank = min(self._traces)
        steps, offset_ns = self._traces[rank].steps, self._offsets_ns[rank]
        lag_ns = max(
            0,
            max(rows[-1].start_ns for rows in self.rows.values()) - steps[self._steps[-1]].end_ns - offset_ns,
        )
        ends = [
            (self._steps[0] - 1, steps[self._steps[0]].begin_ns),
            *((n, steps[n].end_ns) for n in self._steps),
        ]
        return sorted(
            (StepEnd(number, ns + offset_ns + lag_ns) for number, ns in ends), key=lambda end: end.time_ns
        )


def _without_edges(calls: Sequence[Call], edges: set[Call]) -> list[Call]:
    later = list(dropwhile(edges.__contains__, calls))
    return list(dropwhile(edges.__contains__, reversed(later)))[::-1]
