"""What one rank's dump says of its calls."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from collexport.importers.flight_recorder.dump import WORLD, Dump, Entry, GroupConfig, GroupStatus
from collexport.importers.trace import MAX_RANKS, Row, operation_named
from collexport.protocol.events import MILLISECOND_NS, NO_PEER, POINT_TO_POINT, CallMetadata, Operation

# Of the finished calls, so many of the latest are kept, and each group's last.
MAX_FINISHED = 512
FILE_CLOCK_TICK_NS = 20 * MILLISECOND_NS
FINISHED_MESSAGE = -1  # its sequence number: only unfinished messages can be paired
_MESSAGE = re.compile(r"(send|recv) (\d{1,9})(?:->|<-)(\d{1,9})")  # its own rank in the group, and its peer's
# Their inputs must be alike on all ranks.
_SAME_INPUTS = re.compile(r":_?(all_?reduce|broadcast|reduce|all_?gather_base|reduce_scatter_base)$")

_Identity = tuple[str, bool, int]  # the group, whether it is a message, and its number


class DumpedCall(NamedTuple):
    row: Row  # a message's peer is still a rank in its group
    place: int | None  # this rank's in the group, which only a message tells
    has_begun: bool  # on the device; never True unless NCCL times its calls
    is_batched: bool = False
    is_presumed: bool = False  # it is marked as finished, but so is each message of a batch on being issued


@dataclass(frozen=True)
class RankDump:
    calls: Sequence[DumpedCall]
    whole_from: int | None  # the place from which no call is left out; None if none is at all
    configs: dict[str, GroupConfig]  # by the group's name, as are the next two
    descriptions: dict[str, str]
    statuses: dict[str, GroupStatus]
    is_vague: bool  # it lists no finished calls, and its counters of them are of no use
    since_ns: int  # calls before this may have left the ring
    is_gloo: bool
    world_size: int | None
    has_outwaited: bool  # it was written after the time limit of its last call had passed
    last_wait: tuple[int, int] | None  # when it began, and when the rank had given up at the latest


def digest(dump: Dump, written_ns: int) -> RankDump:
    is_gloo = any(map(_is_gloo, dump.entries))
    # Those of gloo and nccl2 count all of a group's calls, and are no sequence numbers.
    has_statuses = not (is_gloo or any(map(_is_nccl2, dump.entries)))
    statuses = _statuses(dump) if has_statuses else {}
    calls = list(_calls(_with_batches_as_messages(dump.entries), statuses))
    latest = {call.row.group: number for number, call in enumerate(calls) if call.row.peer == NO_PEER}
    # Presumed messages can be checked only by counting them from far back.
    most = len(calls) if any(call.is_presumed for call in calls) else MAX_FINISHED
    numbers = {*latest.values(), *range(len(calls))[-most:]}
    kept = [call for number, call in enumerate(calls) if number in numbers or call.row.end_ns is None]
    since_ns = dump.entries[0].time_created_ns if dump.entries and dump.entries[0].record_id else 0
    # A dump of only the active entries has gaps.
    has_gaps = bool(dump.entries) and dump.entries[-1].record_id - dump.entries[0].record_id >= len(
        dump.entries
    )
    is_whole = not (since_ns or has_gaps) and len(calls) <= most
    has_finished = any(call.row.end_ns is not None for call in calls)
    return RankDump(
        calls=kept,
        whole_from=None if is_whole else len(kept) if has_gaps else max(0, len(kept) - most),
        configs=dump.pg_config,
        descriptions=dict(entry.process_group for entry in dump.entries),
        statuses=statuses,
        is_vague=bool(calls) and not has_finished and len(statuses) < len(dump.pg_status) and has_statuses,
        since_ns=since_ns,
        is_gloo=is_gloo,
        world_size=_world_size(dump),
        has_outwaited=any(
            0 < last.timeout_ms * MILLISECOND_NS <= written_ns + FILE_CLOCK_TICK_NS - last.time_created_ns
            for last in dump.entries[-1:]
        ),
        last_wait=_last_wait(dump.entries, calls, written_ns),
    )


def _last_wait(
    entries: Sequence[Entry], calls: Sequence[DumpedCall], written_ns: int
) -> tuple[int, int] | None:
    """An entry has the group's first time limit, which the job may have shortened since."""
    unfinished = takewhile(lambda call: call.row.end_ns is None, reversed(calls))
    if not (waiting := [entries[c.row.description.id - 1] for c in unfinished if c.row.description]):
        return None
    limits = [e.time_created_ns + e.timeout_ms * MILLISECOND_NS for e in waiting if e.timeout_ms]
    return waiting[-1].time_created_ns, min([written_ns, *limits])


def _world_size(dump: Dump) -> int | None:
    """gloo does not note it, but one of its gathers has a part for each rank."""
    sizes = [len(config.ranks) for config in dump.pg_config.values() if config.desc == WORLD]
    for entry in dump.entries:
        if entry.profiling_name == "gloo:all_gather" and entry.process_group[1] == WORLD:
            pairs = zip(entry.input_sizes, entry.output_sizes, strict=False)
            sizes += [gathered[0] for part, gathered in pairs if gathered and gathered[1:] == part]
    return next((size for size in sizes if 0 < size <= MAX_RANKS), None)


def _statuses(dump: Dump) -> dict[str, GroupStatus]:
    """The dump has them by number. Names count up in the same order, unless they are hashes."""
    names = {entry.pg_id: entry.process_group[0] for entry in dump.entries if entry.pg_id is not None}
    if len(dump.pg_config) == len(dump.pg_status) and all(
        re.fullmatch("[0-9]{1,9}", n) for n in dump.pg_config
    ):
        in_order = dict(zip(sorted(dump.pg_status), sorted(dump.pg_config, key=int), strict=True))
        names = in_order if names.items() <= in_order.items() else names
    return {names[number]: status for number, status in dump.pg_status.items() if number in names}


def _with_batches_as_messages(entries: Sequence[Entry]) -> list[Entry]:
    """The entry that ends a batch of messages passes for a collective, with the number of the one before."""
    numbers = {_numbers(entry) for entry in entries if entry.is_p2p}
    # The messages of the first entry may have left the ring.
    numbers |= {_numbers(entry) for entry in entries[:1] if entry.retired}
    return [
        entry.model_copy(update={"is_p2p": True})
        if entry.profiling_name.endswith(":coalesced") and _numbers(entry) in numbers
        else entry
        for entry in entries
    ]


def _numbers(entry: Entry) -> tuple[str, int, int]:
    return entry.process_group[0], entry.collective_seq_id, entry.p2p_seq_id


def _calls(entries: Sequence[Entry], statuses: dict[str, GroupStatus]) -> Iterator[DumpedCall]:
    # The calls of a batch share its number, and only its last entry ever changes its state.
    batches = {_identity(entry): entry for entry in entries}
    finished = _finished(entries, batches, statuses)
    seen, unfinished = set(), Counter[object]()
    for id, entry in enumerate(entries, 1):
        group, is_message, number = identity = _identity(entry)
        batch, is_done = batches[identity], identity in finished
        start_ns = batch.time_created_ns
        end_ns = max(start_ns, batch.time_discovered_completed_ns or 0) if is_done else None
        if message := _MESSAGE.search(entry.profiling_name):
            operation, place, peer = operation_named(message[1]), int(message[2]), int(message[3])
            sequence = FINISHED_MESSAGE if is_done else unfinished[group, operation, peer]
            unfinished[group, operation, peer] += not is_done
            row = Row(start_ns, group, operation, sequence, peer, end_ns, _describe(entry, id))
            is_batched = entry.is_batched if _is_nccl2(entry) else batch is not entry
            is_presumed = is_done and is_batched and _is_nccl2(entry)
            yield DumpedCall(row, place, batch.state == "started", is_batched, is_presumed)
        elif not is_message and identity not in seen:
            seen.add(identity)
            operation = operation_named(batch.profiling_name)
            operation = Operation.OTHER if operation in POINT_TO_POINT else operation  # it has no peer
            row = Row(start_ns, group, operation, number, NO_PEER, end_ns, _describe(batch, id))
            yield DumpedCall(row, None, batch.state == "started")


def _finished(
    entries: Sequence[Entry], batches: dict[_Identity, Entry], statuses: dict[str, GroupStatus]
) -> set[_Identity]:
    finished = {identity for identity, entry in batches.items() if entry.state == "completed"}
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


def _identity(entry: Entry) -> _Identity:
    return entry.process_group[0], entry.is_p2p, entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id


def _is_gloo(entry: Entry) -> bool:
    return entry.profiling_name.startswith("gloo")


def _is_nccl2(entry: Entry) -> bool:
    return entry.profiling_name.startswith(("nccl2:", "nccl-lazy:"))


def _describe(entry: Entry, id: int) -> CallMetadata:
    description = CallMetadata(id, entry.profiling_name, thread=entry.thread_name, site=entry.site)
    if _SAME_INPUTS.search(entry.profiling_name):
        return description._replace(dtypes=tuple(dict.fromkeys(entry.input_dtypes)), shapes=entry.input_sizes)
    return description
