"""Finds what the hub asks for among a node's kept events. The results are on the hub's clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high

import numpy as np

from collexport.agent.summing import collectives
from collexport.agent.summing.rank_log import RankLog
from collexport.protocol.events import END, FAILED, NO_PEER, SECOND_NS, START, UNTIMED, WAIT, Event
from collexport.sums import arrivals, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.messages import Fetched, Order, Vote
from collexport.sums.tables import Chunk, Numbers

# At most this many earlier events are added, so that the period's first segment is whole.
MAX_LEAD = 512
# The usual times of transfers come from this long a time at the beginning of what is kept.
USUAL_NS = 10 * SECOND_NS
MIN_USUAL_TRANSFERS = 3
MAX_USUAL_KINDS = 64


def fetch(log: RankLog, order: Order, known: LastArrivals, offset_ns: int) -> Fetched:
    since_ns, until_ns = order.since_ns - offset_ns, order.until_ns - offset_ns
    chunks, earlier = list[Chunk](), 0
    for chunk in reversed(log.chunks):
        if earlier > MAX_LEAD or chunk.end_position <= order.position:
            break
        if chunks and chunk.end_position != chunks[0].position:
            break
        chunks.insert(0, chunk)
        earlier += chunk.columns.shape[1] * bool(chunk.columns[tables.TIME, -1] <= since_ns)
    events = tables.events_of(chunks)
    # Times may be a little out of order, and the events must have no hole.
    first, end = (
        np.maximum.accumulate(events[tables.TIME]).searchsorted([since_ns, until_ns], "right").tolist()
    )
    events = events[:, _lead(events[:, :end], first) : end]
    events = events[:, events[tables.POSITION] >= order.position]
    position = int(events[tables.POSITION, 0]) if events.size else order.position
    rows = _with_last_arrivals(log, chunks, events, known)
    rows[[tables.TIME, -1]] += offset_ns
    usual = _usual_transfers(log, known, since_ns) if order.wants_usual else []
    return Fetched(order.rank, order.until_ns, position, rows.T.tolist(), usual)


def votes(logs: Iterable[RankLog], collective: int, offset_ns: int) -> Iterator[Vote]:
    """Yields the fingerprints with which this node's ranks have called a collective."""
    found: dict[int, Vote] = {}
    for log in logs:
        events = tables.events_of(chunks := list(log.chunks))
        numbers = collectives.identify(chunks, events, log.latest.batch["job"]["world_size"])[0]
        for place in np.flatnonzero((numbers == collective) & (events[tables.PHASE] == START))[:1]:
            start = Event(*events[: tables.FIELDS, place].tolist())
            (own,) = (c for c in chunks if c.position <= events[tables.POSITION, place] < c.end_position)
            group = next(group for chunk in chunks for group in chunk.groups if group[0] == start.group)
            metadata = next((each for each in own.descriptions if each[0] == start.description), None)
            key = collectives.stable_hash(repr([start.operation, metadata and metadata[1:]]))
            start = start._replace(time_ns=start.time_ns + offset_ns)
            vote = found.get(key) or Vote(collective, key, group, start, metadata, [])  # type: ignore[arg-type]
            found[key] = vote._replace(ranks=[*vote.ranks, log.rank])
    return iter(found.values())


def _lead(events: Numbers, first: int) -> int:
    """Returns the place at which the segment that holds `first` began, with the calls that were then open."""
    least, phases, calls = max(0, first - MAX_LEAD), events[tables.PHASE], events[tables.CALL]
    first = least + int(max(np.flatnonzero(phases[least:first] <= WAIT), default=first - least))
    is_open = (phases[least:first] == START) & tables.is_among(calls[least:first], calls[first:])
    return least + int(min(np.flatnonzero(is_open), default=first - least))


def _with_last_arrivals(
    log: RankLog, chunks: Sequence[Chunk], events: Numbers, known: LastArrivals
) -> Numbers:
    last, is_known = known.of(collectives.identify(chunks, events, log.latest.batch["job"]["world_size"])[0])
    rows = events.copy()
    rows[-2], rows[-1] = NO_PEER, 0
    rows[-2, is_known], rows[-1, is_known] = last[arrivals.LAST_RANK], last[arrivals.LAST_NS]
    return rows


def _usual_transfers(log: RankLog, known: LastArrivals, before_ns: int) -> list[list[int]]:
    """A rank that the hub has not followed has no past there, against which a slow link would show."""
    before_ns = min([before_ns, *(int(c.columns[tables.TIME, 0]) + USUAL_NS for c in log.chunks)])
    chunks = [chunk for chunk in log.chunks if chunk.columns[tables.TIME, -1] < before_ns]
    rows = _with_last_arrivals(log, chunks, tables.events_of(chunks), known)
    is_timed = (rows[tables.PHASE] == END) & (rows[tables.FLAGS] & (UNTIMED | FAILED) == 0)
    kinds = defaultdict(list)
    for *fields, _, last_ns in rows[:, is_timed & (rows[-2] != NO_PEER)][
        :, : 16 * MAX_USUAL_KINDS
    ].T.tolist():
        end = Event(*fields)
        kinds[end.group, end.operation, end.peer, end.nbytes].append((end.time_ns - last_ns, end))
    typical = (median_high(own) for own in kinds.values() if len(own) >= MIN_USUAL_TRANSFERS)
    return [[*end, transfer_ns] for transfer_ns, end in typical if transfer_ns > 0][:MAX_USUAL_KINDS]
