"""Merges the Flight Recorder dumps of all ranks into one Trace."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from collexport.analysis.rank_names import agree, rank_list
from collexport.importers.flight_recorder import completion, dating, dump
from collexport.importers.flight_recorder.calls import RankDump, extract_calls
from collexport.importers.flight_recorder.dump import WORLD
from collexport.importers.flight_recorder.files import DumpFiles
from collexport.importers.trace import Row, Trace, group_label
from collexport.protocol.events import NO_PEER, SECOND_NS, Group, Operation
from collexport.reader_types import Progress, UnreadableInput, no_progress

MAX_NAMED_FILES = 3
_BY_DATES = (
    "Only the files' dates show that the ranks had waited for long. If a copy has renewed those, the job may "
    "still have been running. Put its log beside the dumps to settle that."
)

_Dumps = Mapping[int, RankDump]


def read(files: DumpFiles, hang_after_seconds: float, progress: Progress = no_progress) -> Trace:
    loaded, problems = _load(files.paths, progress)
    ranks, prefix = files.ranks(max(own.world_size or 0 for own in loaded.values()))
    rank_of = dict(zip(files.paths, ranks, strict=True))
    dumps = dating.of_newest_run({rank_of[path]: own for path, own in loaded.items()})
    stale = sorted({rank_of[path] for path in loaded} - dumps.keys())
    known_size = max(own.world_size or 0 for own in dumps.values())
    named = (rank for own in dumps.values() for c in own.configs.values() for rank in c.ranks)
    size = max(known_size or max(set(ranks) - set(stale)) + 1, max(dumps) + 1, max(named, default=0) + 1)
    problems = {path: problem for path, problem in problems.items() if rank_of[path] < size}
    missing, unreadable = sorted(set(range(size)) - set(ranks)), sorted(rank_of[path] for path in problems)
    # Where most dumps are missing, they have not been gathered, and their absence is no evidence.
    suspects = [missing + [r for r in stale if r < size], unreadable] if 2 * len(dumps) >= size else []

    groups, dumps = _groups(dumps, size), _without_late_calls(dumps)
    still = dating.stood_still(dumps, int(hang_after_seconds * SECOND_NS))
    outdated = dating.written_before_last_call(dumps) - still
    dumps = completion.with_messages_checked(
        {r: own for r, own in dumps.items() if r not in outdated}, groups
    )
    rows = _rows(dumps, groups)
    completion.finish_unmarked_collectives(rows, dumps)
    outdated |= completion.reopen_incomplete_collectives(rows, dumps, groups)
    completion.reopen_last_gloo_calls(list(itertools.chain(*suspects)), rows, dumps, groups)
    rows = {rank: own for rank, own in rows.items() if rank not in outdated}
    waiting = {rank for rank, own in rows.items() if any(row.end_ns is None for row in own)}

    notes = {
        f"There is no dump of {rank_list(missing)}.": missing,
        f"What {rank_list(stale)} left is from an earlier run, and was left out.": stale,
        f"{rank_list(outdated)} {agree(outdated, 'was')} dumped before the rest, and left out.": outdated,
        f"`{prefix}` in the names was taken for part of the prefix. If not, give the prefix as PATH.": prefix,
        f"No dump tells the job's size. If it had over {size} ranks, suspect the rest.": not known_size,
    }
    shown = "; ".join(f"{path.name} {problem}" for path, problem in list(problems.items())[:MAX_NAMED_FILES])
    return Trace(
        name=files.paths[0].resolve().parent.name,
        capture="flight_recorder",
        world_size=size,
        rows=rows,
        groups=groups,
        is_timed=False,
        suspects=suspects,
        may_be_running=bool(waiting) and waiting.isdisjoint(still),
        ranks_with_gaps=[rank for rank, own in dumps.items() if own.has_gaps],
        truncation_note=f"Nothing is known of {rank_list(unreadable)}: {shown}." if problems else None,
        notes=[note for note, applies in notes.items() if applies],
        dating_note=_BY_DATES,
    )


def _load(paths: list[Path], progress: Progress) -> tuple[dict[Path, RankDump], dict[Path, str]]:
    loaded, problems = {}, {}
    for number, path in enumerate(paths):
        progress("reading", number / len(paths))
        try:
            loaded[path] = extract_calls(dump.load(path), path.stat().st_mtime_ns)
        except dump.NewerFormat as error:
            raise UnreadableInput(f"{path} {error}. Upgrade collexport.") from None
        except UnreadableInput as error:
            problems[path] = str(error)
    if not loaded:
        raise UnreadableInput(f"no dump can be read: {paths[0]} {problems[paths[0]]}. Copy the dumps again.")
    if not any(own.calls or own.statuses for own in loaded.values()):
        raise UnreadableInput(
            f"the dumps in {paths[0].parent} hold no calls. Run the job with TORCH_FR_BUFFER_SIZE=2000."
        )
    return loaded, problems


def _without_late_calls(dumps: dict[int, RankDump]) -> dict[int, RankDump]:
    """nccl2 dumps a rank only when it times out itself. One that comes too late would seem to be ahead."""
    waits = [own.last_wait for own in dumps.values() if own.last_wait]
    since_ns, until_ns = min(waits, key=itemgetter(1), default=(0, 0))
    starts = (call.row.start_ns for own in dumps.values() for call in own.calls)
    still_ns = until_ns - max((ns for ns in starts if ns < until_ns), default=until_ns)
    # Unless the job stood still for most of that wait, the rank was dumped for another reason.
    if still_ns <= max(completion.CLOCK_ERROR_NS, (until_ns - since_ns) / 2):
        return dumps
    return {
        rank: replace(own, calls=[call for call in own.calls if call.row.start_ns < until_ns])
        for rank, own in dumps.items()
    }


def _groups(dumps: _Dumps, size: int) -> dict[str, Group]:
    """gloo's dumps lack the members of a group, so the ranks that have used it are taken instead."""
    users, labels, members = defaultdict[str, set[int]](set), dict[str, str](), dict[str, list[int]]()
    for rank, own in dumps.items():
        labels.update(own.descriptions)
        members.update({name: config.ranks for name, config in own.configs.items() if rank in config.ranks})
        for name in {*own.descriptions, *own.statuses}:
            users[name].add(rank)
    groups = {}
    for index, name in enumerate(sorted(users)):
        label = labels.get(name, "")
        ranks = members.get(name) or (range(size) if label == WORLD else sorted(users[name]))
        groups[name] = Group(index, name, group_label(label), tuple(ranks))
    return groups


def _rows(dumps: _Dumps, groups: Mapping[str, Group]) -> dict[int, list[Row]]:
    calls = [call for own in dumps.values() for call in own.calls]
    knows_starts = any(call.has_begun for call in calls)
    collectives = {(c.row.group, c.row.sequence): c.row.operation for c in calls if c.row.peer == NO_PEER}
    newest = dict(sorted(collectives))
    rows = {}
    for rank, own in dumps.items():
        rows[rank] = [
            Row(0, group, collectives.get((group, number), Operation.OTHER), number, NO_PEER, 0)
            for group, number in _finished_unlisted(own, newest)
        ]
        for row, group_rank, has_begun, *_ in own.calls:
            members = groups[row.group].ranks or ()
            if knows_starts and row.end_ns is None and not has_begun:  # the device has not come that far
                continue
            if group_rank is None:
                rows[rank].append(row)
            elif max(group_rank, row.peer) < len(members) and members[group_rank] == rank:
                rows[rank].append(row._replace(peer=members[row.peer]))
    return rows


def _finished_unlisted(own: RankDump, newest: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Yields the group and number of each group's last finished collective, if it has left the dump."""
    oldest = {c.row.group: c.row for c in reversed(own.calls) if c.row.peer == NO_PEER}
    for group, row in oldest.items():
        if row.end_ns is None and row.sequence > 1:
            yield group, row.sequence - 1
    with_messages = {call.row.group for call in own.calls if call.row.peer != NO_PEER}
    for group, status in own.statuses.items():
        # The counter is that of the group's messages if the last call was one.
        number = status.last_enqueued_collective
        if group not in oldest and group not in with_messages and 0 < number <= newest.get(group, 0):
            yield group, number
