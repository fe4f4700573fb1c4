"""Extracts the calls from one rank's dump, and decides from that dump alone which have finished."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from collexport.importers.flight_recorder.dump import WORLD, Dump, DumpEntry, GroupConfig, GroupStatus
from collexport.importers.trace import MAX_RANKS, Row, operation_named
from collexport.protocol.events import MILLISECOND_NS, NO_PEER, POINT_TO_POINT, CallMetadata, Operation

# Finished calls are kept only among this many latest calls, or as the last collective of their group.
MAX_FINISHED = 512
FILE_CLOCK_TICK_NS = 20 * MILLISECOND_NS
FINISHED_MESSAGE = -1  # stands in for a sequence number, since only unfinished messages can be paired
_MESSAGE = re.compile(r"(send|recv) (\d{1,9})(?:->|<-)(\d{1,9})")  # both ranks are within the group
# The inputs of these operations must be alike on all ranks.
_SAME_INPUTS = re.compile(r":_?(all_?reduce|broadcast|reduce|all_?gather_base|reduce_scatter_base)$")

_CallKey = tuple[str, bool, int]  # the group, whether it is a message, and its number


class DumpedCall(NamedTuple):
    row: Row  # a message's peer is still a rank in its group
    group_rank: int | None  # this rank's number within the group, which only a message shows
    has_begun: bool  # on the device; never True unless NCCL times its calls
    is_batched: bool = False
    is_presumed: bool = False  # it is marked as finished, but so is each message of a batch on being issued


_Calls = Sequence[DumpedCall]


@dataclass(frozen=True)
class RankDump:
    calls: _Calls
    complete_from: int | None  # no call is missing from this index on; None if the rank's whole run is here
    configs: dict[str, GroupConfig]  # by the group's name, as are the next two
    descriptions: dict[str, str]
    statuses: dict[str, GroupStatus]
    has_gaps: bool  # the dump has no finished calls, and no usable counters of them
    since_ns: int  # calls before this may have left the ring buffer
    is_gloo: bool
    world_size: int | None
    has_timed_out: bool  # the dump was written after the timeout of its last call had passed
    last_wait: tuple[int, int] | None  # when the wait began, and when the rank had given up at the latest
    written_ns: int
    timeout_ns: int | None  # the shortest that any of its calls had

    @property
    def last_call_ns(self) -> int:
        return self.calls[-1].row.start_ns if self.calls else 0


def extract_calls(dump: Dump, written_ns: int) -> RankDump:
    entries = dump.entries
    is_gloo = any(map(_is_gloo, entries))
    # The counters of gloo and nccl2 count all of a group's calls, and are no sequence numbers.
    has_statuses = not (is_gloo or any(map(_is_nccl2, entries)))
    statuses = _statuses(dump) if has_statuses else {}
    calls = list(_calls(_with_batches_as_messages(entries), statuses))
    since_ns = entries[0].time_created_ns if entries and entries[0].record_id else 0
    kept, complete_from = _trim(calls, entries, has_wrapped=since_ns != 0)
    lacks_statuses = has_statuses and len(statuses) < len(dump.pg_status)
    return RankDump(
        calls=kept,
        complete_from=complete_from,
        configs=dump.pg_config,
        descriptions=dict(entry.process_group for entry in entries),
        statuses=statuses,
        has_gaps=lacks_statuses and bool(calls) and all(c.row.end_ns is None for c in calls),
        since_ns=since_ns,
        is_gloo=is_gloo,
        world_size=_world_size(dump),
        has_timed_out=bool(entries) and _has_timed_out(entries[-1], written_ns),
        last_wait=_last_wait(entries, calls, written_ns),
        written_ns=written_ns,
        timeout_ns=min((e.timeout_ms * MILLISECOND_NS for e in entries if e.timeout_ms > 0), default=None),
    )


def _trim(calls: _Calls, entries: Sequence[DumpEntry], has_wrapped: bool) -> tuple[_Calls, int | None]:
    """Drops old finished calls. Returns the rest, and their `complete_from`."""
    latest = {call.row.group: index for index, call in enumerate(calls) if call.row.peer == NO_PEER}
    # Presumed messages can be checked only by counting them from far back.
    most = len(calls) if any(call.is_presumed for call in calls) else MAX_FINISHED
    indices = {*latest.values(), *range(len(calls))[-most:]}
    kept = [call for index, call in enumerate(calls) if index in indices or call.row.end_ns is None]
    if entries and entries[-1].record_id - entries[0].record_id >= len(entries):
        return kept, len(kept)  # a dump of only the active entries leaves out calls anywhere
    return kept, max(0, len(kept) - most) if has_wrapped or len(calls) > most else None


def _has_timed_out(entry: DumpEntry, written_ns: int) -> bool:
    return 0 < entry.timeout_ms * MILLISECOND_NS <= written_ns + FILE_CLOCK_TICK_NS - entry.time_created_ns


def _last_wait(entries: Sequence[DumpEntry], calls: _Calls, written_ns: int) -> tuple[int, int] | None:
    """An entry has the group's original timeout, which the job may have shortened since."""
    unfinished = takewhile(lambda call: call.row.end_ns is None, reversed(calls))
    if not (waiting := [entries[c.row.description.id - 1] for c in unfinished if c.row.description]):
        return None
    limits = [e.time_created_ns + e.timeout_ms * MILLISECOND_NS for e in waiting if e.timeout_ms]
    return waiting[-1].time_created_ns, min([written_ns, *limits])


def _world_size(dump: Dump) -> int | None:
    """gloo does not record the world size, but the output of an all-gather has a part for each rank."""
    sizes = [len(config.ranks) for config in dump.pg_config.values() if config.desc == WORLD]
    for entry in dump.entries:
        if entry.profiling_name == "gloo:all_gather" and entry.process_group[1] == WORLD:
            pairs = zip(entry.input_sizes, entry.output_sizes, strict=False)
            sizes += [gathered[0] for part, gathered in pairs if gathered and gathered[1:] == part]
    return next((size for size in sizes if 0 < size <= MAX_RANKS), None)


def _statuses(dump: Dump) -> dict[str, GroupStatus]:
    """Maps the statuses from group numbers to names. Both count up together, unless the names are hashes."""
    names = {entry.pg_id: entry.process_group[0] for entry in dump.entries if entry.pg_id is not None}
    if len(dump.pg_config) == len(dump.pg_status) and all(
        re.fullmatch("[0-9]{1,9}", n) for n in dump.pg_config
    ):
        in_order = dict(zip(sorted(dump.pg_status), sorted(dump.pg_config, key=int), strict=True))
        names = in_order if names.items() <= in_order.items() else names
    return {names[number]: status for number, status in dump.pg_status.items() if number in names}


def _with_batches_as_messages(entries: Sequence[DumpEntry]) -> list[DumpEntry]:
    """The entry that ends a batch of messages passes for a collective, with the number of the one before."""
    numbers = {_sequence_ids(entry) for entry in entries if entry.is_p2p}
    # The messages of the first entry may have left the ring.
    numbers |= {_sequence_ids(entry) for entry in entries[:1] if entry.retired}
    return [
        entry.model_copy(update={"is_p2p": True})
        if entry.profiling_name.endswith(":coalesced") and _sequence_ids(entry) in numbers
        else entry
        for entry in entries
    ]


def _sequence_ids(entry: DumpEntry) -> tuple[str, int, int]:
    return entry.process_group[0], entry.collective_seq_id, entry.p2p_seq_id


def _calls(entries: Sequence[DumpEntry], statuses: dict[str, GroupStatus]) -> Iterator[DumpedCall]:
    # The calls of a batch share its number, and only its last entry ever changes its state.
    batches = {_call_key(entry): entry for entry in entries}
    finished = _finished(entries, batches, statuses)
    seen, unfinished = set(), Counter[object]()
    for id, entry in enumerate(entries, 1):
        group, is_message, number = key = _call_key(entry)
        batch, is_done = batches[key], key in finished
        start_ns = batch.time_created_ns
        end_ns = max(start_ns, batch.time_discovered_completed_ns or 0) if is_done else None
        if message := _MESSAGE.search(entry.profiling_name):
            operation, group_rank, peer = operation_named(message[1]), int(message[2]), int(message[3])
            sequence = FINISHED_MESSAGE if is_done else unfinished[group, operation, peer]
            unfinished[group, operation, peer] += not is_done
            row = Row(start_ns, group, operation, sequence, peer, end_ns, _metadata(entry, id))
            is_batched = entry.is_batched if _is_nccl2(entry) else batch is not entry
            is_presumed = is_done and is_batched and _is_nccl2(entry)
            yield DumpedCall(row, group_rank, batch.state == "started", is_batched, is_presumed)
        elif not is_message and key not in seen:
            seen.add(key)
            operation = operation_named(batch.profiling_name)
            operation = Operation.OTHER if operation in POINT_TO_POINT else operation  # it has no peer
            row = Row(start_ns, group, operation, number, NO_PEER, end_ns, _metadata(batch, id))
            yield DumpedCall(row, None, batch.state == "started")


def _finished(
    entries: Sequence[DumpEntry], batches: dict[_CallKey, DumpEntry], statuses: dict[str, GroupStatus]
) -> set[_CallKey]:
    finished = {key for key, entry in batches.items() if entry.state == "completed"}
    # A backend that does not report completion only retires its entries, as the others do after a failure.
    finished |= {
        i for i, e in batches.items() if e.retired and (_is_gloo(e) or (_is_nccl2(e) and not finished))
    }
    if finished or len(batches) == len(entries):
        return finished
    # A dump of only the active entries has lost the last one of each finished batch, and kept the others.
    counts_messages = {entry.process_group[0]: entry.is_p2p for entry in entries}
    return {
        (group, is_message, number)
        for (group, is_message, number), last in batches.items()
        if not last.profiling_name.endswith("coalesced")
        and is_message == counts_messages[group]
        and number <= statuses.get(group, GroupStatus()).last_completed_collective
    }


def _call_key(entry: DumpEntry) -> _CallKey:
    return entry.process_group[0], entry.is_p2p, entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id


def _is_gloo(entry: DumpEntry) -> bool:
    return entry.profiling_name.startswith("gloo")


def _is_nccl2(entry: DumpEntry) -> bool:
    return entry.profiling_name.startswith(("nccl2:", "nccl-lazy:"))


def _metadata(entry: DumpEntry, id: int) -> CallMetadata:
    description = CallMetadata(id, entry.profiling_name, thread=entry.thread_name, site=entry.site)
    if _SAME_INPUTS.search(entry.profiling_name):
        return description._replace(dtypes=tuple(dict.fromkeys(entry.input_dtypes)), shapes=entry.input_sizes)
    return description
