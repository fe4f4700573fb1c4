"""Chooses the events of an excerpt: those of the followed ranks, and of whichever ranks held those up.

It only guesses whom the analysis will take a rank to have waited for. Where it is wrong, the analysis
finds that call missing, and charges nobody for the time before it.

Which ranks to follow: the suspects, and enough of the others to show what is usual.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from statistics import median

from collexport.analysis.downsampling.collective_index import Last
from collexport.analysis.downsampling.event_buffer import (
    BACK,
    BACKWARD,
    CALL,
    FLAGS,
    GROUP,
    OPERATION,
    PHASE,
    TIME,
    Stream,
)
from collexport.analysis.downsampling.event_store import Store
from collexport.analysis.inputs import EventRange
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
# So many more witnesses than suspects, so that a median is theirs.
MIN_WITNESSES = 5
# A witness brings its whole pipeline, if that is no longer than this.
MAX_STAGES = 64
# Following a rank takes two or three times its own events. With this share of the ranks, all cost no more.
MAX_SHARE = 1 / 3


def followed(store: Store, world_size: int, focus: Focus) -> list[int]:
    """The witnesses come first, in an order that does not change."""
    streams = store.streams
    ranks: dict[int, None] = {}
    suspects = [*dict.fromkeys((*focus.suspects, *_as_slow(store, focus)))][:MAX_SUSPECTS]
    wanted = MIN_WITNESSES + len(suspects)
    for rank in _spread(world_size):
        if rank in streams and rank not in ranks:
            ranks |= dict.fromkeys(_pipeline_of(rank, streams))
            if not (wanted := wanted - 1):
                break
    if len(ranks) > MAX_SHARE * world_size:
        return [*ranks | dict.fromkeys(streams)]
    return [
        *ranks
        | dict.fromkeys(rank for rank in (*suspects, *sorted(focus.densely_sampled)) if rank in streams)
    ]


def _as_slow(store: Store, focus: Focus) -> list[int]:
    """Of ranks that are late together, the path shows one at a time. But all of them wait little."""
    shares = {rank: waits.share for rank, waits in store.waits.items()} if focus.suspects else {}
    if not shares or focus.suspects[0] not in shares:
        return []
    usual, own = median(shares.values()), shares[focus.suspects[0]]
    found = [rank for rank, share in shares.items() if usual - share > max(MIN_GAP, (usual - own) / 2)]
    return found if len(found) <= MAX_SUSPECTS else []


def _spread(size: int) -> Iterator[int]:
    """The first, the middle, the quarters and so on: they are on different nodes for as long as can be."""
    bits = max(1, (size - 1).bit_length())
    return (int(f"{number:0{bits}b}"[::-1], 2) * size >> bits for number in range(2**bits))


def _pipeline_of(rank: int, streams: Mapping[int, Stream]) -> list[int]:
    found = [rank]
    for member in found:
        found += sorted(other for other in streams[member].partners.difference(found) if other in streams)
        if len(found) > MAX_STAGES:
            return [rank]
    return found


# How many events before a stretch may be needed to tell when it began.
MAX_LEAD = 512
# A shorter hole between two runs of a rank is filled.
MIN_HOLE = 4
_NEW_GROUP = int(Operation.NEW_GROUP)


class Trail:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ends: dict[int, int] = {}  # by rank, of what has been passed on
        self._unbroken: set[int] = set()  # the ranks whose next run may continue their previous one
        self._waits_in_sight: set[Hashable] = set()

    def break_off(self) -> None:
        self._unbroken.clear()

    def runs(
        self, followed: Iterable[int], since_ns: int, until_ns: int, earliest_ns: int
    ) -> list[EventRange]:
        """The trail goes back to stretches that end at `earliest_ns`."""
        streams = self._store.streams
        spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        todo: list[tuple[int, int]] = []
        for rank in followed:
            first = max(self._ends.get(rank, 0), streams[rank].number_at(since_ns))
            if first < (end := streams[rank].number_at(until_ns)):
                spans[rank].append((first, end))
                todo += [
                    (rank, number) for number in range(first, end) if _ends_a_stretch(streams[rank][number])
                ]

        seen, read = set(todo), set(spans)
        while todo:
            rank, number = todo.pop()
            first, previous = self._look_back(rank, number)
            spans[rank].append((first, number + 1))
            if previous and previous.time_ns >= earliest_ns and (step := previous[1:]) not in seen:
                seen.add(step)
                if previous.number >= max(streams[previous.rank].first, self._ends.get(previous.rank, 0)):
                    todo.append(step)
                    read.add(previous.rank)
        runs = [run for rank, own in spans.items() for run in self._runs_of(rank, own)]
        for rank in read:
            streams[rank].repack()
        return runs

    def _look_back(self, rank: int, number: int) -> tuple[int, Last | None]:
        """The first event that the stretch which ends there needs, and the one before it on the path."""
        stream = self._store.streams[rank]
        least, event = max(stream.first, number - MAX_LEAD), stream[number]
        at = next((at for at in range(number - 1, least - 1, -1) if _ends_a_stretch(stream[at])), None)
        if at is None:
            return number, None
        before, first = stream[at], at
        is_in_sight = before[PHASE] == WAIT or before[FLAGS] & BLOCKING
        # On a device, the end of DDP's last bucket may be marked only with the next call, or never.
        is_last_bucket = before[FLAGS] & OPEN_ENDED and before[BACKWARD] not in (NO_BACKWARD, event[BACKWARD])
        awaited = [before] if is_in_sight or is_last_bucket else []
        done_ns = before[TIME]
        if before[PHASE] == WAIT and (home := at - before[BACK]) >= least:
            self._waits_in_sight.add(_habit(stream, stream[home]))
        for place in range(at + 1, number):
            if (end := stream[place])[PHASE] != END:
                continue
            home = place - end[BACK]
            if is_in_sight and end[CALL] == before[CALL]:
                done_ns = end[TIME]
            elif least <= home < place and self._is_awaited_unseen(stream, stream[home], event):
                awaited.append(end)
                first, done_ns = min(first, home), end[TIME]

        lasts = (self._last(rank, call) for call in awaited)
        last = max((last for last in lasts if last and last.time_ns <= event[TIME]), default=None)
        if last and (last.time_ns >= before[TIME] or done_ns - before[TIME] >= BLOCKED_NS):
            return first, last
        return first, Last(before[TIME], rank, at)

    def _is_awaited_unseen(self, stream: Stream, start: list[int], next_call: list[int]) -> bool:
        return not (
            start[FLAGS] & BLOCKING
            or start[OPERATION] in POINT_TO_POINT
            or start[BACKWARD] == next_call[BACKWARD] != NO_BACKWARD
            or _habit(stream, start) in self._waits_in_sight
        )

    def _last(self, rank: int, event: list[int]) -> Last | None:
        return self._store.meetings.last(rank, event, self._store.streams[rank].groups.get(event[GROUP]))

    def _runs_of(self, rank: int, spans: list[tuple[int, int]]) -> Iterator[EventRange]:
        stream, end = self._store.streams[rank], self._ends.get(rank, 0)
        is_unbroken = rank in self._unbroken and end >= stream.first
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
            yield EventRange(rank, continues, [self._with_last(rank, stream[number]) for number in numbers])
            self._ends[rank] = end
            self._unbroken.add(rank)

    def _with_last(self, rank: int, event: list[int]) -> list[int]:
        last = self._last(rank, event)
        return [*event[:BACK], *((last.rank, last.time_ns) if last else (NO_PEER, 0))]


def _ends_a_stretch(event: list[int]) -> bool:
    return event[PHASE] <= WAIT and event[OPERATION] != _NEW_GROUP


def _habit(stream: Stream, start: list[int]) -> Hashable:
    """Calls that are waited for alike, on any rank."""
    group = stream.groups.get(start[GROUP])
    return group and len(group.ranks or ()), start[OPERATION], start[BACKWARD] != NO_BACKWARD
