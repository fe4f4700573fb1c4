"""A simulated job as an event table."""

from collexport.protocol.events import NO_PEER, SECOND_NS, Operation
from tests.simulation.ranks import BOOT_NS, play

HEADER = ["rank", "group", "operation", "sequence", "start", "end", "peer"]


def rows_of(program, size=4, number=lambda rank: rank, **how):
    """`number` gives the ranks other numbers."""
    rows = []
    for rank in play(program, size, **how):
        names = {group.index_on_rank: f"g{abs(hash(ranks or ()))}" for ranks, group in rank.groups.items()}
        for meeting, start in rank.handles:
            times = [f"{(ns - BOOT_NS) / SECOND_NS:.6f}" for ns in (start.time_ns, meeting.done_ns)]
            peer = "" if start.peer == NO_PEER else str(number(start.peer))
            call = [names[start.group], Operation(start.operation).name, str(start.sequence)]
            rows.append([str(number(rank.rank)), *call, *times, peer])
    return rows


def as_text(rows, separator=",", header=HEADER):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])
