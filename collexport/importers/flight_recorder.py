"""A job's Flight Recorder dumps, put together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from collexport.analysis.rank_names import agree, rank_list
from collexport.analysis.slow.matching import SYNCHRONISING
from collexport.events import NO_PEER, SECOND_NS, Group, Operation
from collexport.importers import dump, dump_files
from collexport.importers.dump_calls import RankDump, digest
from collexport.importers.trace import Row, Trace
from collexport.reading import Progress, Unreadable, quietly

# A rank that lacks more of the collectives which another has finished was dumped earlier, while the job ran.
MAX_FAILED_CALLS = 32
# The wall clocks of two nodes are taken to differ by less.
CLOCK_ERROR_NS = SECOND_NS
MAX_NAMED_FILES = 3
_WORLD = "default_pg"

_Dumps = Mapping[int, RankDump]


def read(files: Mapping[Path, str], progress: Progress = quietly) -> Trace:
    """`files` is what `dump_files.find` returns."""
    loaded, problems = _load(list(files), progress)
    worlds = (c.ranks for own in loaded.values() for c in own.configs.values() if c.desc == _WORLD)
    ranks = dump_files.ranks(list(files.values()), max(map(len, worlds), default=None))
    rank_of = dict(zip(files, ranks, strict=True))
    dumps = {rank_of[path]: own for path, own in loaded.items()}
    named = (rank for own in dumps.values() for c in own.configs.values() for rank in c.ranks)
    size = max(max(ranks), max(named, default=0)) + 1
    groups = _groups(dumps, size)

    rows = _rows(dumps, groups)
    outdated = _undo_false_finishes(rows, dumps, groups)
    missing, unreadable = sorted(set(range(size)) - set(ranks)), sorted(rank_of[path] for path in problems)
    notes = [f"There is no dump of {rank_list(missing)}."] * bool(missing)
    if outdated:
        notes.append(
            f"{rank_list(outdated)} {agree(outdated, 'was')} dumped earlier than the rest, and left out."
        )
    shown = "; ".join(f"{path.name} {problem}" for path, problem in list(problems.items())[:MAX_NAMED_FILES])
    return Trace(
        name=next(iter(files)).resolve().parent.name,
        capture="flight_recorder",
        world_size=size,
        rows={rank: own for rank, own in rows.items() if rank not in outdated},
        groups=groups,
        is_timed=False,
        # Where most dumps are missing, they have not been gathered, and their absence says nothing.
        suspects=[missing, unreadable] if 2 * (len(missing) + len(unreadable)) <= size else [],
        vague=[rank for rank, own in dumps.items() if own.is_vague],
        cut_off=f"Nothing is known of {rank_list(unreadable)}: {shown}." if problems else None,
        notes=notes,
    )


def _load(paths: list[Path], progress: Progress) -> tuple[dict[Path, RankDump], dict[Path, str]]:
    loaded, problems = {}, {}
    for number, path in enumerate(paths):
        progress("reading", number / len(paths))
        try:
            loaded[path] = digest(dump.load(path))
        except dump.NewerFormat as error:
            raise Unreadable(f"{path} {error}. Upgrade collexport.") from None
        except Unreadable as error:
            problems[path] = str(error)
    if not loaded:
        raise Unreadable(f"no dump can be read: {paths[0]} {problems[paths[0]]}. Copy the dumps again.")
    if not any(own.calls or own.statuses for own in loaded.values()):
        raise Unreadable(
            f"the dumps in {paths[0].parent} hold no calls. Run the job with TORCH_FR_BUFFER_SIZE=2000."
        )
    return loaded, problems


def _groups(dumps: _Dumps, size: int) -> dict[str, Group]:
    """gloo loses its groups' members. Then they are the ranks that have used the group."""
    users, labels, members = defaultdict[str, set[int]](set), dict[str, str](), dict[str, list[int]]()
    for rank, own in dumps.items():
        labels.update(own.descriptions)
        members.update({name: config.ranks for name, config in own.configs.items() if rank in config.ranks})
        for name in {*own.descriptions, *own.statuses}:
            users[name].add(rank)
    groups = {}
    for index, name in enumerate(sorted(users)):
        label = labels.get(name, "")
        ranks = members.get(name) or (range(size) if label == _WORLD else sorted(users[name]))
        label = "world" if label == _WORLD else "other" if label in ("", "undefined") else label
        groups[name] = Group(index, name, label, tuple(ranks))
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
        for row, place, has_begun in own.calls:
            members = groups[row.group].ranks or ()
            if knows_starts and row.end_ns is None and not has_begun:  # the device has not come that far
                continue
            if place is None:
                rows[rank].append(row)
            elif max(place, row.peer) < len(members) and members[place] == rank:
                rows[rank].append(row._replace(peer=members[row.peer]))
    return rows


def _finished_unlisted(own: RankDump, newest: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """For each group, the last collective that the rank has finished, if it is no longer in the dump."""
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


def _undo_false_finishes(rows: dict[int, list[Row]], dumps: _Dumps, groups: Mapping[str, Group]) -> set[int]:
    """A call that timed out or was aborted is listed as finished. It is not, if a member never made it.

    Returns the ranks whose dumps are too far behind for that to be the reason.
    """
    reached = {r: {row.group: row.sequence for row in own if row.peer == NO_PEER} for r, own in rows.items()}
    last_ones = {
        name: min((reached[r].get(name, 0), dumps[r].since_ns, r) for r in ranks)
        for name, group in groups.items()
        if (ranks := [rank for rank in group.ranks or () if rank in rows and not dumps[rank].is_vague])
    }
    outdated = set()
    for own in rows.values():
        lacked = defaultdict(list)
        for call, row in enumerate(own):
            if row.end_ns and row.operation in SYNCHRONISING and row.group in last_ones:
                number, since_ns, _ = last_ones[row.group]
                if row.sequence > number and (
                    number or not since_ns or row.start_ns > since_ns + CLOCK_ERROR_NS
                ):
                    lacked[row.group].append(call)
        for name, calls in lacked.items():
            if len(calls) > MAX_FAILED_CALLS:
                outdated.add(last_ones[name][2])
        first = min(
            (calls[0] for calls in lacked.values() if len(calls) <= MAX_FAILED_CALLS), default=len(own)
        )
        own[first:] = [row._replace(end_ns=None) for row in own[first:]]
    return outdated
