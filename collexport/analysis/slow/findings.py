"""Turns suspicions into findings that keep their identity while they stand, and puts them in words."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from collexport.analysis.slow.suspects import Key, Suspicion, Window, suspicions
from collexport.events import SECOND_NS
from collexport.report import Finding

# A suspicion must last this long to become a finding.
CONFIRM_NS = SECOND_NS

_PLANNED_GC = (
    "Call gc.freeze() and gc.disable() after set-up, then gc.collect() on all ranks at the same step, "
    "every 50 steps or so"
)
_REMEDIES = {
    ("straggler", "gc"): f"{_PLANNED_GC}; and keep fewer Python objects alive on this rank.",
    ("rotating", "gc"): f"{_PLANNED_GC}.",
    ("straggler", "unknown"): (
        "Look at what this rank does that the others do not (`py-spy dump --pid PID` shows its stack), "
        "and at its node's load."
    ),
    (
        "rotating",
        "unknown",
    ): "Give all ranks equal work in each step: batches of like size, loaded ahead of time.",
}


@dataclass
class _Case:
    first_ns: int
    id: str | None = None  # given on confirmation
    since: str = ""


class Findings:
    def __init__(self) -> None:
        self._cases: dict[Key, _Case] = {}
        self._numbers = itertools.count(1)

    def update(self, window: Window, nodes: Mapping[int, str], now: str) -> tuple[Finding, ...]:
        standing = {key for key, case in self._cases.items() if case.id}
        found = sorted(suspicions(window, standing), key=lambda suspicion: -suspicion.lost_ns)
        self._cases = {s.key: self._cases.get(s.key) or _Case(window.end_ns) for s in found}
        findings = []
        for suspicion in found:
            case = self._cases[suspicion.key]
            replaces_one = any(key[:2] == suspicion.key[:2] for key in standing)
            if case.id is None and (replaces_one or window.end_ns - case.first_ns >= CONFIRM_NS):
                case.id, case.since = f"{suspicion.key[0]}-{next(self._numbers)}", now
            if case.id is not None:
                findings.append(_finding(suspicion, case.id, case.since, window, nodes))
        return tuple(findings)


def _finding(suspicion: Suspicion, id: str, since: str, window: Window, nodes: Mapping[int, str]) -> Finding:
    kind, ranks, cause = suspicion.key
    fraction = min(1.0, suspicion.lost_ns / window.observed_ns)
    evidence: dict[str, Any] = {
        "observed_seconds": _seconds(window.observed_ns),
        "gc_share": round(suspicion.gc_ns / suspicion.lost_ns, 3),
        "ranks_involved": suspicion.ranks_involved,
    }
    where = None
    if cause == "gc":
        pause_ns, pauses, line_ns = Counter[int](), Counter[int](), Counter[str]()
        for episode in suspicion.episodes:
            pause_ns.update(episode.pause_ns)
            pauses.update(episode.pauses)
            line_ns.update(episode.line_ns)
        generation, total_ns = pause_ns.most_common(1)[0]
        evidence.update(
            generation=generation,
            pauses=pauses[generation],
            mean_pause_seconds=_seconds(total_ns / pauses[generation], digits=6),
        )
        where = line_ns.most_common(1)[0][0] if line_ns else None

    why = "Python garbage collection" if cause == "gc" else "cause unknown"
    who = f"rank {ranks[0]} ({nodes[ranks[0]]})" if ranks else "a different rank each time"
    return Finding(
        id=id,
        since=since,
        kind=kind,
        ranks=ranks,
        nodes=tuple(nodes[rank] for rank in ranks),
        cause=cause,
        lost_seconds=_seconds(suspicion.lost_ns),
        lost_fraction=round(fraction, 4),
        where=where,
        summary=f"{who} costs this job {fraction:.0%} of its time: {why}",
        remedy=_REMEDIES[kind, cause],
        evidence=evidence,
    )


def _seconds(nanoseconds: float, digits: int = 3) -> float:
    return round(nanoseconds / SECOND_NS, digits)
