"""A run's ranks: who is heard, and who has gone."""

from typing import NamedTuple

from collexport.events import MILLISECOND_NS, SECOND_NS, Source
from collexport.hub.member import Member

# By how much a rank's next batch is overdue when it counts as silent, and as no longer reporting.
SILENT_NS = 3 * SECOND_NS // 2
NOT_REPORTING_NS = 5 * SECOND_NS
# An event is stamped a moment before it is queued, so a batch can miss the last of its time.
IN_TRANSIT_NS = 20 * MILLISECOND_NS
# All lifelines break both when the job is killed and when the proxy is. A proxy gets this long to return.
PROXY_RESTART_NS = 15 * SECOND_NS


class Gone(NamedTuple):
    member: Member
    time_ns: int
    exit_code: int | None


class Roster(dict[int, Member]):
    """By rank."""

    def __init__(self, interval_ns: int) -> None:
        """`interval_ns` is the time between two batches of a rank."""
        self._interval_ns = interval_ns
        self._cut_off_ns = 0

    @property
    def have_all_gone(self) -> bool:
        return not any(member.is_present and member.closed_ns is None for member in self.values())

    def enter(self, source: Source, now_ns: int) -> Member:
        return self.get(source.rank) or self.setdefault(source.rank, Member(source, now_ns))

    def knows(self, source: Source) -> bool:
        return source.rank in self and self[source.rank].source.member == source.member

    def on(self, connection: object) -> list[Member]:
        return [] if connection is None else [m for m in self.values() if m.connection == connection]

    def heard_within(self, limit_ns: int, now_ns: int) -> list[int]:
        since_ns = now_ns - limit_ns - self._interval_ns
        return [rank for rank, m in self.items() if m.is_present and m.latest and m.heard_ns >= since_ns]

    def reporting(self, now_ns: int) -> int:
        return sum(not self[rank].is_behind for rank in self.heard_within(NOT_REPORTING_NS, now_ns))

    def note_cut_off(self, now_ns: int) -> None:
        """Ranks cannot get through just now, so one that has closed its connection may well be alive."""
        self._cut_off_ns = now_ns

    def look_for_exits(self, now_ns: int, followed_ns: int) -> tuple[list[Gone], bool]:
        """Those that have newly gone, and False while a closed connection may be only a reconnection.

        `followed_ns` is when `collexport run` last came through.
        """
        gone, sure = [], True
        if self._may_have_lost_their_proxy(now_ns, followed_ns):
            self.note_cut_off(now_ns)
        for member in self.values():
            if member.is_gone:
                continue
            if member.local is not None and member.local.gone_ns is not None:
                gone.append(Gone(member, member.local.gone_ns, member.local.exit_code))
            elif member.closed_ns is not None and not (member.is_watched or member.has_left):
                if now_ns - max(member.closed_ns, self._cut_off_ns) > SILENT_NS + self._interval_ns:
                    gone.append(Gone(member, member.closed_ns, None))
                else:
                    sure = False
        return gone, sure

    def _may_have_lost_their_proxy(self, now_ns: int, followed_ns: int) -> bool:
        if not all(m.connection is None and m.closed_ns and m.is_present for m in self.values()):
            return False
        cut_ns = max((member.closed_ns or 0 for member in self.values()), default=0)
        return followed_ns < cut_ns + IN_TRANSIT_NS and now_ns - cut_ns < PROXY_RESTART_NS
