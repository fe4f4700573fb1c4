"""Decides from the dumps' times which belong together, and whether the job stood still as they were taken."""

from collections.abc import Mapping
from itertools import pairwise, takewhile

from collexport.analysis.thresholds import LONGER_FACTOR, MIN_WAIT_NS
from collexport.importers.flight_recorder.calls import FILE_CLOCK_TICK_NS, RankDump
from collexport.importers.flight_recorder.dump import WORLD
from collexport.protocol.events import SECOND_NS, SYNCHRONISING

# Two times that differ by more than this are not of one moment, however poorly the clocks agree.
STALE_NS = 30 * SECOND_NS

_Dumps = Mapping[int, RankDump]


def of_newest_run(dumps: _Dumps) -> dict[int, RankDump]:
    """A run overwrites an earlier one's dumps, but not those of ranks that it lacks or that write none."""
    began_ns: dict[str, int] = {}  # by group: all its members were running by then
    for own in dumps.values():
        sure = own.calls[:-1] if own.is_gloo else own.calls  # gloo lists a call that has failed as finished
        rows = (call.row for call in reversed(sure))
        firsts = {r.group: r.start_ns for r in rows if r.end_ns is not None and r.operation in SYNCHRONISING}
        for group, start_ns in firsts.items():
            key = WORLD if own.descriptions[group] == WORLD else group
            began_ns[key] = max(start_ns, began_ns.get(key, 0))

    def is_recent(own: RankDump) -> bool:
        latest_ns = max(began_ns.get(key, 0) for key in (WORLD, *own.descriptions))
        return not own.calls or own.last_call_ns + STALE_NS >= latest_ns

    recent = {rank: own for rank, own in dumps.items() if is_recent(own)}
    by_age = sorted(recent.values(), key=lambda own: -own.last_call_ns)
    size = next((own.world_size for own in by_age if own.world_size), None)
    return {rank: own for rank, own in recent.items() if own.world_size in (None, size)}


def stood_still(dumps: _Dumps, hang_after_ns: int) -> set[int]:
    """Returns the ranks that had been where their dumps show them for unusually long, or for a timeout."""
    ranks = set()
    for rank, own in dumps.items():
        waiting = takewhile(lambda call: call.row.end_ns is None, reversed(own.calls))
        since_ns = min((call.row.start_ns for call in waiting), default=own.last_call_ns)
        starts_ns = [call.row.start_ns for call in own.calls if call.row.start_ns <= since_ns]
        usual_ns = max((later - earlier for earlier, later in pairwise(starts_ns)), default=hang_after_ns)
        limit_ns = min(
            hang_after_ns, own.timeout_ns or hang_after_ns, max(MIN_WAIT_NS, LONGER_FACTOR * usual_ns)
        )
        if not _is_dated(own) or own.written_ns + FILE_CLOCK_TICK_NS - since_ns >= limit_ns:
            ranks.add(rank)
    return ranks


def written_before_last_call(dumps: _Dumps) -> set[int]:
    """Returns the ranks that were dumped before the job's last call began, and may have gone on since."""
    last_ns = max((own.last_call_ns for own in dumps.values()), default=0)
    return {rank for rank, own in dumps.items() if max(own.written_ns, own.last_call_ns) < last_ns}


def _is_dated(own: RankDump) -> bool:
    """An archive may give a file a date from before its own calls."""
    return own.written_ns + STALE_NS >= own.last_call_ns
