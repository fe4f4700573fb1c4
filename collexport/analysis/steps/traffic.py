"""Measures how many bytes each group moves in a step, and its bus bandwidth as nccl-tests defines it."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable

from collexport.analysis import bounded
from collexport.analysis.steps.period import Sums, Traffic, TrafficKey
from collexport.analysis.stragglers.graph.awaited_calls import BLOCKED_NS
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.protocol.events import INEXACT, REPLAY, SECOND_NS, Operation
from collexport.report import GroupTraffic


class TrafficMeter:
    def __init__(self) -> None:
        self.transfer_ns = Counter[TrafficKey]()  # over the whole run
        self._members: defaultdict[TrafficKey, set[int]] = defaultdict(set)
        self._busy_until_ns = OrderedDict[Hashable, int]()  # by group, or by the two ends of messages

    def note_member(self, call: RankCall) -> None:
        self._members[call.group.label, call.start.operation].add(call.rank)

    def add(self, collective: Collective, traffic: Traffic | None) -> None:
        """A transfer begins with the last arrival, or when the one before it on its group has ended."""
        last, end_ns = collective.last_arrival, _end_ns(collective)
        if end_ns is None or end_ns - last.start_ns <= collective.uncertainty_ns:
            return
        channel = (last.group.key, collective.operation is Operation.SEND and tuple(collective.members))
        begin_ns = max(last.start_ns, self._busy_until_ns.get(channel, 0))
        bounded.put(self._busy_until_ns, channel, max(begin_ns, end_ns))
        key = (collective.group_label, int(collective.operation))
        self.transfer_ns[key] += (transfer_ns := max(0, end_ns - begin_ns))
        if traffic is not None:
            traffic.transfer_ns[key] += transfer_ns
            traffic.bus_bytes[key] += _bus_bytes(collective)

    def summary(self, sums: Sums) -> tuple[GroupTraffic, ...]:
        """Returns the traffic in these steps, the largest first."""
        found, traffic = [], sums.traffic
        for (label, operation), nbytes in (+traffic.nbytes).items():
            seen_ns = sum(sums.rank_ns[rank] for rank in self._members[label, operation])
            timed = (label, Operation.SEND if operation == Operation.RECV else operation)
            bus_bytes, transfer_ns = traffic.bus_bytes[timed], traffic.transfer_ns[timed]
            found.append(
                GroupTraffic(
                    group=label,
                    operation=Operation(operation).name,
                    bytes_per_step=round(nbytes * sums.step_ns / max(1, seen_ns), 1),
                    bus_bytes_per_second=round(bus_bytes * SECOND_NS / transfer_ns, 1)
                    if bus_bytes and transfer_ns
                    else None,
                )
            )
        return tuple(sorted(found, key=lambda each: (-each.bytes_per_step, each.group, each.operation)))


def _end_ns(collective: Collective) -> int | None:
    """Stamps can only be late, so the earliest counts, unless a member may finish before the others."""
    last_ns, calls = collective.last_arrival.start_ns, list(collective.calls.values())
    if collective.operation is Operation.SEND:
        calls = [call for call in calls if call.start.operation == Operation.RECV]
    ends = [call.end_ns for call in calls if call.end_ns is not None and _has_true_end(call, last_ns)]
    return (min if collective.synchronises else max)(ends, default=None)


def _has_true_end(call: RankCall, last_ns: int) -> bool:
    """Some ends are stamped when `wait()` returns. If that came late and did not block, they say nothing."""
    wait_ns, end_ns = call.wait_ns or 0, call.end_ns or 0
    is_by_late_wait = wait_ns > last_ns + BLOCKED_NS and 0 <= end_ns - wait_ns < BLOCKED_NS
    return not (is_by_late_wait or call.delayed_since_ns or call.start.flags & (REPLAY | INEXACT))


def _bus_bytes(collective: Collective) -> int:
    """Returns what a link must carry. `nbytes` is what one member puts in, or gets from a scatter."""
    size, nbytes = len(collective.members), collective.nbytes
    match collective.operation:
        case Operation.ALLREDUCE:
            return 2 * nbytes * (size - 1) // size
        case Operation.REDUCE_SCATTER | Operation.ALLTOALL:
            return nbytes * (size - 1) // size
        case Operation.ALLGATHER | Operation.GATHER | Operation.SCATTER:
            return nbytes * (size - 1)
    return nbytes * (size > 1)
