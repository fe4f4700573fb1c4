"""Peers that begin a stretch apart and end it together have waited for each other out of our sight."""

from collections.abc import Mapping

from collexport.analysis.stragglers.graph.segment import Link, Segment
from collexport.analysis.stragglers.graph.timeline import Timeline
from collexport.protocol.events import MILLISECOND_NS

MIN_APART_NS = 5 * MILLISECOND_NS
# Their ends are this many times closer than their beginnings.
TOGETHER_RATIO = 4


def relink(cohort: list[Segment], timelines: Mapping[int, Timeline]) -> None:
    """If so, let all begin with the last: the wait is then nobody's work, and the path leads there."""
    if len(cohort) < 2 or not all(member.comparable and member.cohorts for member in cohort):
        return
    last = max(cohort, key=lambda member: member.begin_ns)
    apart_ns = last.begin_ns - min(member.begin_ns for member in cohort)
    ends = [member.end_ns for member in cohort]
    if apart_ns < max(MIN_APART_NS, TOGETHER_RATIO * (max(ends) - min(ends))) or min(ends) <= last.begin_ns:
        return
    together = tuple(cohort)
    for member in together:
        member.waited_with = together
        if member is not last:
            member.begin_ns, member.previous = last.begin_ns, last.previous
            member.link = Link.BLIND if last.link is Link.BLIND else Link.RELEASED
            member.paused_ns = timelines[member.rank].pauses.total_ns(*member.on_host)
