"""Turns candidates that last into findings, which keep their id for as long as they are active."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collexport.analysis.stragglers.detection.messages import MessageContext, finding
from collexport.analysis.stragglers.detection.rules import Candidate, FindingKey
from collexport.analysis.thresholds import CONFIRM_NS
from collexport.report import Finding


@dataclass
class _Tracked:
    first_ns: int
    id: str | None = None  # given on confirmation
    since: str = ""
    began_ns: int = 0


class Debouncer:
    def __init__(self) -> None:
        self._tracked: dict[FindingKey, _Tracked] = {}
        self._numbers = itertools.count(1)

    @property
    def active(self) -> set[FindingKey]:
        return {key for key, tracked in self._tracked.items() if tracked.id}

    @property
    def began_ns(self) -> dict[str, int]:
        return {tracked.id: tracked.began_ns for tracked in self._tracked.values() if tracked.id}

    def shift(self, by_ns: int) -> None:
        """Time that was not analysed confirms no candidate."""
        for tracked in self._tracked.values():
            tracked.first_ns += by_ns

    def update(
        self, found: Sequence[Candidate], context: MessageContext, date_of: Callable[[int], str]
    ) -> tuple[Finding, ...]:
        active = self.active
        self._tracked = {c.key: self._tracked.get(c.key) or _Tracked(c.window.end_ns) for c in found}
        findings = []
        for candidate in sorted(found, key=lambda c: (-c.lost_fraction, c.ranks)):
            tracked, window = self._tracked[candidate.key], candidate.window
            replaces_one = any(key[:2] == candidate.key[:2] for key in active)
            has_lasted = window.is_whole_job or window.end_ns - tracked.first_ns >= CONFIRM_NS
            if tracked.id is None and (replaces_one or has_lasted or candidate.is_plain):
                tracked.began_ns = began_ns = candidate.stats.part(candidate.diagnosis.cause == "gc").began_ns
                tracked.id, tracked.since = f"{candidate.kind}-{next(self._numbers)}", date_of(began_ns)
            if tracked.id is not None:
                findings.append(finding(candidate, tracked.id, tracked.since, context))
        return tuple(findings)
