"""Chooses the events to analyse: those of the followed ranks, and of whichever ranks held those up.

It only guesses whom the straggler detector will take a rank to have waited for. Where it is wrong, the
detector finds that call missing, and blames nobody for the time before it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from statistics import median

from collexport.analysis.downsampling.collective_index import LastArrival
from collexport.analysis.downsampling.event_buffer import (
    BACK,
    BACKWARD,
    CALL,
    FLAGS,
    GROUP,
    OPERATION,
    PHASE,
    TIME,
    EventBuffer,
)
from collexport.analysis.downsampling.event_store import EventStore
from collexport.analysis.inputs import EventRange
from collexport.analysis.rank_names import spread
from collexport.analysis.stragglers.detector import Focus
from collexport.analysis.stragglers.graph.awaited_calls import BLOCKED_NS
from collexport.protocol.events import (
    BLOCKING,
    END,
    NO_BACKWARD,
    NO_PEER,
    OPEN_ENDED,
    POINT_TO_POINT,
    WAIT,
    Operation,
)

MAX_SUSPECTS = 32
# A rank that waits this much less than most, as a share of its time, may be among the slow ones.
MIN_GAP = 0.03
# There are this many more baseline ranks than suspects, so that a median is that of a healthy rank.
MIN_BASELINE_RANKS = 5
# A baseline rank brings its whole pipeline, if that is no longer than this.
MAX_STAGES = 64
# Following a rank takes two or three times its own events. Beyond this share, following all is as cheap.
MAX_SHARE = 1 / 3
# At most this many earlier events are searched for the beginning of a segment.
MAX_LEAD = 512
# A shorter hole between two ranges of events is filled.
MIN_HOLE = 4
_NEW_GROUP = int(Operation.NEW_GROUP)


def followed_ranks(store: EventStore, world_size: int, focus: Focus) -> list[int]:
    """Returns the ranks to follow: baseline ranks, in an order that does not change, and then suspects."""
    buffers = store.buffers
    ranks: dict[int, None] = {}
    suspects = [*dict.fromkeys((*focus.suspects, *_similarly_slow(store, focus)))][:MAX_SUSPECTS]
    wanted = MIN_BASELINE_RANKS + len(suspects)
    for rank in spread(world_size):
        if rank in buffers and rank not in ranks:
            ranks |= dict.fromkeys(_pipeline_of(rank, buffers))
            if not (wanted := wanted - 1):
                break
    if len(ranks) > MAX_SHARE * world_size:
        return [*ranks | dict.fromkeys(buffers)]
    return [
        *ranks
        | dict.fromkeys(rank for rank in (*suspects, *sorted(focus.densely_sampled)) if rank in buffers)
    ]


def _similarly_slow(store: EventStore, focus: Focus) -> list[int]:
    """The critical path shows only one of several ranks that are late together, but all wait little."""
    shares = {rank: waits.share for rank, waits in store.waits.items()} if focus.suspects else {}
    if not shares or focus.suspects[0] not in shares:
        return []
    usual, own = median(shares.values()), shares[focus.suspects[0]]
    found = [rank for rank, share in shares.items() if usual - share > max(MIN_GAP, (usual - own) / 2)]
    return found if len(found) <= MAX_SUSPECTS else []


def _pipeline_of(rank: int, buffers: Mapping[int, EventBuffer]) -> list[int]:
    found = [rank]
    for member in found:
        found += sorted(other for other in buffers[member].partners.difference(found) if other in buffers)
        if len(found) > MAX_STAGES:
            return [rank]
    return found


class PathSampler:
    """Walks back from the followed ranks through the last arrivals, and passes on the events on the way."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._ends: dict[int, int] = {}  # by rank, the number after the last event passed on
        self._unbroken: set[int] = set()  # the ranks whose next range may continue their previous one
        self._explicit_waits: set[Hashable] = set()  # the kinds of call whose waits are recorded

    def mark_gap(self) -> None:
        self._unbroken.clear()

    def ranges(
        self, followed: Iterable[int], since_ns: int, until_ns: int, earliest_ns: int
    ) -> list[EventRange]:
        """The walk goes back as far as the segments that end at `earliest_ns`."""
        buffers = self._store.buffers
        spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        todo: list[tuple[int, int]] = []
        for rank in followed:
            first = max(self._ends.get(rank, 0), buffers[rank].number_at(since_ns))
            if first < (end := buffers[rank].number_at(until_ns)):
                spans[rank].append((first, end))
                todo += [(rank, n) for n in range(first, end) if _ends_a_segment(buffers[rank][n])]

        seen, read = set(todo), set(spans)
        while todo:
            rank, number = todo.pop()
            first, previous = self._look_back(rank, number)
            spans[rank].append((first, number + 1))
            if previous and previous.time_ns >= earliest_ns and (step := previous[1:]) not in seen:
                seen.add(step)
                if previous.number >= max(buffers[previous.rank].first, self._ends.get(previous.rank, 0)):
                    todo.append(step)
                    read.add(previous.rank)
        ranges = [each for rank, own in spans.items() for each in self._ranges_of(rank, own)]
        for rank in read:
            buffers[rank].repack()
        return ranges

    def _look_back(self, rank: int, number: int) -> tuple[int, LastArrival | None]:
        """Returns the first event needed by the segment that ends here, and its predecessor on the path."""
        buffer = self._store.buffers[rank]
        least, event = max(buffer.first, number - MAX_LEAD), buffer[number]
        at = next((at for at in range(number - 1, least - 1, -1) if _ends_a_segment(buffer[at])), None)
        if at is None:
            return number, None
        before, first = buffer[at], at
        is_explicit = before[PHASE] == WAIT or before[FLAGS] & BLOCKING
        # On a device, the end of DDP's last bucket may be recorded only with the next call, or never.
        is_last_bucket = before[FLAGS] & OPEN_ENDED and before[BACKWARD] not in (NO_BACKWARD, event[BACKWARD])
        awaited = [before] if is_explicit or is_last_bucket else []
        done_ns = before[TIME]
        if before[PHASE] == WAIT and (start_at := at - before[BACK]) >= least:
            self._explicit_waits.add(_wait_kind(buffer, buffer[start_at]))
        for place in range(at + 1, number):
            if (end := buffer[place])[PHASE] != END:
                continue
            start_at = place - end[BACK]
            if is_explicit and end[CALL] == before[CALL]:
                done_ns = end[TIME]
            elif least <= start_at < place and self._is_awaited_implicitly(buffer, buffer[start_at], event):
                awaited.append(end)
                first, done_ns = min(first, start_at), end[TIME]

        lasts = (self._last(rank, call) for call in awaited)
        last = max((last for last in lasts if last and last.time_ns <= event[TIME]), default=None)
        if last and (last.time_ns >= before[TIME] or done_ns - before[TIME] >= BLOCKED_NS):
            return first, last
        return first, LastArrival(before[TIME], rank, at)

    def _is_awaited_implicitly(self, buffer: EventBuffer, start: list[int], next_call: list[int]) -> bool:
        return not (
            start[FLAGS] & BLOCKING
            or start[OPERATION] in POINT_TO_POINT
            or start[BACKWARD] == next_call[BACKWARD] != NO_BACKWARD
            or _wait_kind(buffer, start) in self._explicit_waits
        )

    def _last(self, rank: int, event: list[int]) -> LastArrival | None:
        return self._store.collectives.last(rank, event, self._store.buffers[rank].groups.get(event[GROUP]))

    def _ranges_of(self, rank: int, spans: list[tuple[int, int]]) -> Iterator[EventRange]:
        buffer, end = self._store.buffers[rank], self._ends.get(rank, 0)
        is_unbroken = rank in self._unbroken and end >= buffer.first
        joined: list[tuple[bool, list[int]]] = []
        for first, until in sorted(spans):
            if until <= end:
                continue
            continues = is_unbroken and first - end < MIN_HOLE
            if not (continues and joined):
                joined.append((continues, []))
            joined[-1][1].extend(range(end if continues else max(first, end), until))
            end, is_unbroken = until, True
        for continues, numbers in joined:
            yield EventRange(rank, continues, [self._with_last(rank, buffer[number]) for number in numbers])
            self._ends[rank] = end
            self._unbroken.add(rank)

    def _with_last(self, rank: int, event: list[int]) -> list[int]:
        last = self._last(rank, event)
        return [*event[:BACK], *((last.rank, last.time_ns) if last else (NO_PEER, 0))]


def _ends_a_segment(event: list[int]) -> bool:
    return event[PHASE] <= WAIT and event[OPERATION] != _NEW_GROUP


def _wait_kind(buffer: EventBuffer, start: list[int]) -> Hashable:
    """Calls with the same result are waited for in the same way, on any rank."""
    group = buffer.groups.get(start[GROUP])
    return group and len(group.ranks or ()), start[OPERATION], start[BACKWARD] != NO_BACKWARD
