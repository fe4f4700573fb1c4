"""Remembers the findings of a whole run, including those that have cleared."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from collexport.report import Cause, Finding, Kind, Report

# Beyond this many, the cheapest are forgotten.
MAX_FINDINGS = 100

_Key = tuple[Kind, tuple[int, ...], Cause | None]


class FindingHistory:
    """Keeps a finding that comes and goes only once, as it was at its costliest."""

    def __init__(self) -> None:
        self._costliest: dict[_Key, Finding] = {}
        self._active: dict[_Key, Finding] = {}
        self._cleared_at: dict[_Key, str] = {}

    def copy(self) -> "FindingHistory":
        other = copy(self)
        other._costliest, other._cleared_at = dict(self._costliest), dict(self._cleared_at)
        return other

    def add(self, report: Report) -> None:
        before, self._active = self._active, {_key(finding): finding for finding in report.findings}
        new = [finding for key, finding in self._active.items() if key not in before]
        for key in before.keys() - self._active.keys():
            if key not in self._cleared_at and any(_refines(finding, before[key]) for finding in new):
                del self._costliest[key]
            else:
                self._cleared_at[key] = report.generated_at
        for key, finding in self._active.items():
            self._costliest[key] = max(finding, self._costliest.get(key, finding), key=_cost)
        while len(self._cleared_at) > MAX_FINDINGS and (over := self._cleared_at.keys() - self._active):
            cheapest = min(over, key=lambda key: _cost(self._costliest[key]))
            del self._costliest[cheapest], self._cleared_at[cheapest]

    def forget(self, before: str) -> None:
        """Forgets the findings that were over before this timestamp."""
        for key in [key for key, at in self._cleared_at.items() if at < before and key not in self._active]:
            del self._costliest[key], self._cleared_at[key]

    def cleared(self) -> list[Finding]:
        """Returns the findings that are no longer active, the costliest first."""
        over = [(self._costliest[k], at) for k, at in self._cleared_at.items() if k not in self._active]
        findings = [replace(f, cleared=True, evidence={**f.evidence, "cleared_at": at}) for f, at in over]
        return sorted(findings, key=_cost, reverse=True)


def with_cleared(report: Report, cleared: Iterable[Finding]) -> Report:
    """Adds to the last report of a run the findings that had cleared by then."""
    active = set(map(_key, report.findings))
    earlier = tuple(finding for finding in cleared if _key(finding) not in active)
    summary = report.summary
    if earlier and not active:
        summary += f"; earlier, {earlier[0].summary}"
    return replace(report, summary=summary, findings=report.findings + earlier)


def _key(finding: Finding) -> _Key:
    """A slowdown's cause is the share that has grown most, which can change while the slowdown lasts."""
    return finding.kind, finding.ranks, None if finding.kind == "slowdown" else finding.cause


def _cost(finding: Finding) -> float:
    """The seconds alone would choose a moment after the fault, when the window has diluted it."""
    return finding.lost_seconds * finding.lost_fraction


def _refines(new: Finding, old: Finding) -> bool:
    """Returns whether the new finding is the old one, with its cause or its ranks now known better."""
    same_ranks = new.ranks == old.ranks or not set(new.ranks).isdisjoint(old.ranks)
    return new.id == old.id or (new.kind == old.kind and same_ranks and old.cause in ("unknown", new.cause))
