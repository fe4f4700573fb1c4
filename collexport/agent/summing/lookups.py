"""Finds what the hub asks for among a node's kept events. The results are on the hub's clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high

import numpy as np

from collexport.agent.summing.event_log import EventLog
from collexport.protocol.events import END, FAILED, NO_PEER, SECOND_NS, START, UNTIMED, WAIT, Event
from collexport.sums import arrivals, collectives, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.messages import Fetched, Order, Vote
from collexport.sums.tables import EventBlock, Numbers

# At most this many earlier events are added, so that the period's first segment is whole.
MAX_LEAD = 512
# The usual times of transfers come from this long a time at the beginning of what is kept.
USUAL_NS = 10 * SECOND_NS
MIN_USUAL_TRANSFERS = 3
MAX_USUAL_KINDS = 64


def fetch(log: EventLog, order: Order, known: LastArrivals, offset_ns: int) -> Fetched:
    since_ns, until_ns = order.since_ns - offset_ns, order.until_ns - offset_ns
    blocks, earlier = list[EventBlock](), 0
    for block in reversed(log.blocks):
        if earlier > MAX_LEAD or block.end_position <= order.position:
            break
        if blocks and block.end_position != blocks[0].position:
            break
        blocks.insert(0, block)
        earlier += block.columns.shape[1] * bool(block.columns[tables.TIME, -1] <= since_ns)
    events = tables.events_of(blocks)
    # Times may be a little out of order, and the events must have no hole.
    first, end = (
        np.maximum.accumulate(events[tables.TIME]).searchsorted([since_ns, until_ns], "right").tolist()
    )
    events = events[:, _lead(events[:, :end], first) : end]
    events = events[:, events[tables.POSITION] >= order.position]
    position = int(events[tables.POSITION, 0]) if events.size else order.position
    rows = _with_last_arrivals(log, blocks, events, known)
    rows[[tables.TIME, -1]] += offset_ns
    usual = _usual_transfers(log, known, since_ns) if order.wants_usual else []
    return Fetched(order.rank, order.until_ns, position, rows.T.tolist(), usual)


def votes(logs: Iterable[EventLog], collective: int, offset_ns: int) -> Iterator[Vote]:
    """Yields the fingerprints with which this node's ranks have called a collective."""
    found: dict[int, Vote] = {}
    for log in logs:
        events = tables.events_of(blocks := list(log.blocks))
        numbers = collectives.identify(blocks, events, log.latest.batch["job"]["world_size"])[0]
        for place in np.flatnonzero((numbers == collective) & (events[tables.PHASE] == START))[:1]:
            start = Event(*events[: tables.FIELDS, place].tolist())
            (own,) = (c for c in blocks if c.position <= events[tables.POSITION, place] < c.end_position)
            group = next(group for block in blocks for group in block.groups if group[0] == start.group)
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
    log: EventLog, blocks: Sequence[EventBlock], events: Numbers, known: LastArrivals
) -> Numbers:
    last, is_known = known.of(collectives.identify(blocks, events, log.latest.batch["job"]["world_size"])[0])
    rows = events.copy()
    rows[-2], rows[-1] = NO_PEER, 0
    rows[-2, is_known], rows[-1, is_known] = last[arrivals.LAST_RANK], last[arrivals.LAST_NS]
    return rows


def _usual_transfers(log: EventLog, known: LastArrivals, before_ns: int) -> list[list[int]]:
    """A rank that the hub has not followed has no past there, against which a slow link would show."""
    before_ns = min([before_ns, *(int(c.columns[tables.TIME, 0]) + USUAL_NS for c in log.blocks)])
    blocks = [block for block in log.blocks if block.columns[tables.TIME, -1] < before_ns]
    rows = _with_last_arrivals(log, blocks, tables.events_of(blocks), known)
    is_timed = (rows[tables.PHASE] == END) & (rows[tables.FLAGS] & (UNTIMED | FAILED) == 0)
    kinds = defaultdict(list)
    for *fields, _, last_ns in rows[:, is_timed & (rows[-2] != NO_PEER)][
        :, : 16 * MAX_USUAL_KINDS
    ].T.tolist():
        end = Event(*fields)
        kinds[end.group, end.operation, end.peer, end.nbytes].append((end.time_ns - last_ns, end))
    typical = (median_high(own) for own in kinds.values() if len(own) >= MIN_USUAL_TRANSFERS)
    return [[*end, transfer_ns] for transfer_ns, end in typical if transfer_ns > 0][:MAX_USUAL_KINDS]
