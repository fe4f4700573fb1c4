"""Turns suspicions into findings that keep their identity while they stand."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from collexport.analysis.stragglers.detection.candidate import Candidate, Key
from collexport.analysis.stragglers.detection.messages import MessageContext, finding
from collexport.protocol.events import SECOND_NS
from collexport.report import Finding

# A suspicion must last this long to become a finding.
CONFIRM_NS = SECOND_NS


@dataclass
class _Case:
    first_ns: int
    id: str | None = None  # given on confirmation
    since: str = ""


class Findings:
    def __init__(self) -> None:
        self._cases: dict[Key, _Case] = {}
        self._numbers = itertools.count(1)

    @property
    def standing(self) -> set[Key]:
        return {key for key, case in self._cases.items() if case.id}

    def update(self, found: Sequence[Candidate], scene: MessageContext, now: str) -> tuple[Finding, ...]:
        standing = self.standing
        self._cases = {s.key: self._cases.get(s.key) or _Case(s.window.end_ns) for s in found}
        findings = []
        for suspicion in sorted(found, key=lambda s: (-s.lost_fraction, s.ranks)):
            case = self._cases[suspicion.key]
            replaces_one = any(key[:2] == suspicion.key[:2] for key in standing)
            has_lasted = suspicion.window.is_whole or suspicion.window.end_ns - case.first_ns >= CONFIRM_NS
            if case.id is None and (replaces_one or has_lasted):
                case.id, case.since = f"{suspicion.kind}-{next(self._numbers)}", now
            if case.id is not None:
                findings.append(finding(suspicion, case.id, case.since, scene))
        return tuple(findings)
