"""One rank, as the hub hears it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from collexport.events import SECOND_NS, Batch, Event, Source
from collexport.hub import limits
from collexport.hub.local_rank import LocalRank
from collexport.slices import TAIL

MAX_UNPLACED_BATCHES = 16


@dataclass
class Member:
    source: Source
    heard_ns: int
    latest: Batch | None = None  # without its events
    # Batches that wait for the offset of their clock to be known, or for those after them. Each has
    # the number of events that we have cut from its front.
    unplaced: deque[tuple[Batch, int]] = field(default_factory=lambda: deque(maxlen=MAX_UNPLACED_BATCHES))
    local: LocalRank | None = None
    is_behind: bool = False  # its latest batch was old when it was sent, so its present is still to come
    connection: object = None  # None behind a proxy, where it has a lifeline instead
    closed_ns: int | None = None  # when either closed
    has_left: bool = False  # by its own word
    is_gone: bool = False  # as the analysis has been told
    _lost: int = 0  # events that it has sent and the analysis has not had; they count as dropped
    _second: int = 0
    _batches: int = 0  # in that second

    @property
    def is_watched(self) -> bool:
        """Whether we learn of its end from its process, and need not guess from its connection."""
        return self.local is not None and self.local.pidfd is not None

    @property
    def is_present(self) -> bool:
        return not (self.has_left or self.is_gone)

    @property
    def held_events(self) -> int:
        return sum(len(batch.columns[0]) for batch, _ in self.unplaced)

    def count_batch(self, now_ns: int) -> None:
        """Raises Refused if there are too many."""
        second = now_ns // SECOND_NS
        self._second, self._batches = second, self._batches + 1 if second == self._second else 1
        limits.BATCH_RATE.check(self._batches)

    def note(self, batch: Batch, keeps_all: bool) -> int:
        """The last events are kept anyway: they say where the rank is. Returns how many are not."""
        self.latest = replace(batch, position=batch.end_position, columns=[()])
        if cut := 0 if keeps_all else max(0, len(batch.columns[0]) - TAIL):
            batch = replace(batch, position=batch.position + cut, columns=[c[cut:] for c in batch.columns])
        self.unplaced.append((batch, cut))
        return cut

    def release(self) -> Iterator[Batch]:
        while self.unplaced:
            batch, cut = self.unplaced.popleft()
            if cut:
                self._lost += cut
                yield _without_events(batch, batch.position, batch.dropped + self._lost)
            yield replace(batch, dropped=batch.dropped + self._lost) if self._lost else batch

    def give_up(self, released: Batch) -> Batch:
        """What the analysis is told in the place of a batch that it could not take."""
        self._lost += (count := max(1, len(released.columns[0])))  # even an empty one leaves a gap
        return _without_events(released, released.end_position, released.dropped + count)

    def unsent(self, now_ns: int) -> Batch | None:
        if self.local is None:
            return None
        same_ring = self.latest is not None and self.latest.source.origin == self.local.source.origin
        latest = self.latest if same_ring else None
        return self.local.unsent(latest, latest.end_position if latest else self.local.source.origin, now_ns)


def _without_events(batch: Batch, position: int, dropped: int) -> Batch:
    """As if the rank's own queue had been full, after which the analysis trusts no count of that rank's."""
    kept = ("job", "source", "until_ns", "gc_collections", "gc_pause_ns", "run_queue_ns")
    kept_too = ("expects_wait", "is_connecting", "farewell")
    fields = {name: getattr(batch, name) for name in (*kept, *kept_too)}
    return Batch(**fields, position=position, dropped=dropped, columns=[()] * len(Event._fields))
