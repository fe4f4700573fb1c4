"""Finds the rank that failed first, or that the others waited for, in what a job's log says.

A log does not list a group's members, and may lack any line. So a rank that times out is never blamed for
that, and silence counts only if the launcher saw the rank and all other ranks are known to have waited.
"""

import signal
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from collexport.analysis.failures.evidence import at, listed
from collexport.analysis.failures.job_log import WORLD, JobLog, LoggedExit, LoggedWait
from collexport.analysis.failures.offline_hangs import HangVerdict
from collexport.analysis.rank_names import agree, rank_list, ranks_by_value, who
from collexport.protocol.events import SYNCHRONISING, Operation
from collexport.report import Finding, Kind

# A log's times are in whole seconds, and the nodes' clocks differ a little.
CLOCK_ERROR_SECONDS = 2
# Messages have counters of their own, and a batch of them has no operation.
_UNNUMBERED = (Operation.SEND, Operation.RECV, Operation.OTHER)
# A rank that has timed out ends with one of these.
_CODES_OF_WAITERS = (1, -signal.SIGABRT)
_NEXT_TIME = (
    "Give the logs of all nodes, with the launcher's last lines. For the next time, add collexport.enable(), "
    "or set TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and put TORCH_FR_DUMP_TEMP_FILE on "
    "a shared disk."
)
_LOOK_AT_OUTPUT = "Look at the last output of {}. With collexport.enable(), the next hang shows the stack."


@dataclass
class _Conclusion:
    kind: Kind
    ranks: Sequence[int]
    summary: str
    remedy: str
    details: list[str] = field(default_factory=list)
    where: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


def find_failure(log: JobLog, now: str) -> HangVerdict:
    return _LogAnalysis(log).verdict(now)


def add_log(traced: HangVerdict, log: JobLog, now: str) -> HangVerdict:
    """A trace shows the calls of all groups, so its verdict comes first unless a rank has failed."""
    logged, named = find_failure(log, now), [rank for finding in traced.findings for rank in finding.ranks]
    is_better = any(found.kind == "rank_lost" or (found.ranks and not named) for found in logged.findings)
    if is_better or not traced.findings:
        return logged
    first, *others = traced.findings
    details = [*first.evidence["details"], *_explain_root_cause(log, named)]
    first = replace(first, evidence=first.evidence | {"details": details})
    return replace(traced, findings=(first, *others), state=traced.state or logged.state)


def _explain_root_cause(log: JobLog, culprits: Collection[int]) -> list[str]:
    """Returns a line on the ranks that torchrun calls the root cause, if they are not to blame."""
    if not (ranks := sorted(log.root_causes.difference(culprits))):
        return []
    waited = ", after waiting for another rank" * all(log.ranks[rank].waits for rank in ranks)
    return [f'torchrun\'s "Root Cause", {rank_list(ranks)}, is only the first exit that it saw{waited}.']


class _LogAnalysis:
    def __init__(self, log: JobLog) -> None:
        self._log, self._ranks = log, dict(sorted(log.ranks.items()))
        self._waits = {rank: own.waits[0] for rank, own in self._ranks.items() if own.waits}
        # A rank that is told of a timeout while it has an unfinished call waits too.
        for rank, own in self._ranks.items():
            if own.counts and own.counts.enqueued > max(0, own.counts.completed) and not own.waits:
                number = max(0, own.counts.completed) + 1
                self._waits[rank] = LoggedWait(False, sequence=number, group=WORLD, label="world")
        self._others = [rank for rank in range(log.size) if rank not in self._waits]

    def verdict(self, now: str) -> HangVerdict:
        found = self._raised() or self._exited() or self._mismatch() or self._hang() or self._left()
        if found is None:
            return self._without_finding()
        waits = {rank: wait for rank, wait in self._waits.items() if rank not in found.ranks}
        names = self._names(waits)
        name, waiting = next(iter(ranks_by_value(names)), (None, []))
        places = {rank: names[rank] + at(wait.where) for rank, wait in waits.items()}
        details = [*listed(places, lambda place, ranks: f"{rank_list(ranks)}: in {place}"), *found.details]
        evidence = {"collective": name, "waiting": waiting, "missing": list(found.ranks), **found.evidence}
        finding = Finding(
            id=f"{found.kind}-1",
            since=now,
            kind=found.kind,
            ranks=tuple(found.ranks),
            nodes=self._nodes(found.ranks),
            cause="unknown",
            lost_seconds=round(max((wait.seconds for wait in self._log.waits), default=0.0), 3),
            lost_fraction=0.0,
            where=found.where,
            summary=found.summary,
            remedy=found.remedy,
            evidence=evidence | {"details": details + _explain_root_cause(self._log, found.ranks)},
        )
        return HangVerdict((finding,), state="failed" if found.kind == "rank_lost" else "hung")

    def _raised(self) -> _Conclusion | None:
        errors = {rank: own.error for rank, own in self._ranks.items() if own.error}
        if not errors or self._is_common({rank: e.text.partition(":")[0] for rank, e in errors.items()}):
            return None
        first = ranks_by_value(errors)[0][0]
        texts = listed(errors, lambda error, ranks: f"{self._who(ranks)} raised {error.text}")
        remedy = "Look at this rank's own output; the others' errors only follow from it."
        details, evidence = [f"raised at {first.where}"] * bool(first.where), {"exception": first.text}
        return _Conclusion("rank_lost", [*errors], "; ".join(texts), remedy, details, first.where, evidence)

    def _exited(self) -> _Conclusion | None:
        """Blames a rank that ended by itself without having waited, unless its lines may just be missing."""
        exits = self._own_exits()
        if killed := {rank: own for rank, own in exits.items() if own.code == -signal.SIGKILL}:
            exits = killed
        elif self._log.has_timeout or self._log.unranked_waits or len(exits) > 1 or self._unseen():
            return None
        elif not self._log.unranked_error:
            exits = {rank: own for rank, own in exits.items() if own.code not in _CODES_OF_WAITERS}
        manners = {rank: _manner(own) for rank, own in exits.items()}
        if not exits or self._is_common(manners) or any(own.error for own in self._ranks.values()):
            return None
        (manner, ranks), error = ranks_by_value(manners)[0], None if killed else self._log.unranked_error
        summary = f"{self._who(ranks)} {agree(ranks, manner)}"
        remedy = "Look for the out-of-memory killer in its node's dmesg, and at the scheduler's log."
        remedy = (
            remedy if killed else "Look at this rank's own output; the others' errors only follow from it."
        )
        details = (
            [f"The log's last traceback, which has no rank: {error.text}{at(error.where)}"] if error else []
        )
        return _Conclusion(
            "rank_lost", ranks, summary, remedy, details, None, {"exit_code": exits[ranks[0]].code}
        )

    def _left(self) -> _Conclusion | None:
        """Blames the only rank that did not wait, if it ended without an error."""
        if (
            not self._waits
            or len(self._others) != 1
            or not (own := self._exit(self._others[0]))
            or own.code != 0
        ):
            return None
        summary = f"{self._who(self._others)} ended without an error; {self._waiting(())}"
        remedy = "Give all ranks the same number of batches, or train inside DDP's join() context."
        return _Conclusion("rank_lost", self._others, summary, remedy)

    def _mismatch(self) -> _Conclusion | None:
        for calls in self._collectives().values():
            operations = {rank: wait.operation.name for rank, wait in calls.items()}
            # Only in these must the sizes be alike: an all-gather or an all-to-all may be uneven.
            is_even = set(operations.values()) <= {"ALLREDUCE", "BROADCAST", "REDUCE"}
            sizes = {rank: wait.elements for rank, wait in calls.items() if wait.elements and is_even}
            for name, values in (("operation", operations), ("size", sizes)):
                if len(sides := ranks_by_value(values)) > 1:
                    usual = sides[0][1] if 2 * len(sides[0][1]) > len(values) else []
                    return self._describe_mismatch(
                        name, values, sorted(values.keys() - usual) if usual else []
                    )
        return None

    def _describe_mismatch(self, name: str, values: Mapping[int, str], minority: list[int]) -> _Conclusion:
        shown = ", but ".join(listed(values, lambda value, ranks: f"{value} on {rank_list(ranks)}"))
        # The ranks that the log lacks could outvote those that it has.
        minority = minority if 2 * (len(values) - len(minority)) > len(values) + len(self._unseen()) else []
        subject = f"{self._who(minority)} {'disagrees' if len(minority) == 1 else 'disagree'} with the others"
        call = self._names(self._waits)[ranks_by_value(values)[0][1][0]]
        summary = f"{subject if minority else 'the ranks disagree'} about the {name} of {call}: {shown}"
        remedy = (
            f"Every member of a group must make the same collectives in the same order, with the same {name}."
        )
        return _Conclusion("mismatch", minority, summary, remedy, evidence={"field": name})

    def _hang(self) -> _Conclusion | None:
        if not self._log.has_timeout or self._left():
            return None
        where = next((wait.where for wait in self._log.waits if wait.where), None)
        for ranks, phrase, proof in self._proofs():
            if ranks:
                summary = f"{self._who(ranks)} {agree(ranks, phrase)}; {self._waiting(ranks)}"
                return _Conclusion(
                    "hang", ranks, summary, _LOOK_AT_OUTPUT.format(rank_list(ranks)), [proof], where
                )
        summary = f"{self._waiting(())}, and the log does not show who is to blame"
        return _Conclusion("hang", [], summary, _NEXT_TIME, list(self._gaps()), where)

    def _proofs(self) -> Iterator[tuple[list[int], str, str]]:
        """Yields the ranks that each kind of evidence blames, what they did, and how the log shows it."""
        yield (
            self._stalled(),
            "has not finished a collective that other members have",
            ("Look for a device error there: in the job's output, and as an Xid line in dmesg."),
        )
        yield (
            self._behind(),
            "has not enqueued the collective",
            ("That is by PyTorch's own count of the calls. A rank that is stuck inside NCCL looks the same."),
        )
        yield self._late(), "has come too late", "It began to wait only after the others had timed out."
        is_alone = len(self._others) == 1 and self._waits and self._was_running(self._others[0])
        yield (
            self._others if is_alone else [],
            "has not come",
            "It was still running, and is the only rank in the log that did not give up in a call. "
            "If the job had more nodes, it may have waited for one of those: give their logs too.",
        )

    def _stalled(self) -> list[int]:
        """Returns the ranks that are still in a collective which needs all members, and others have left."""
        for (group, sequence), calls in self._collectives().items():
            waits = [wait for wait in self._waits.values() if group and wait.group == group]
            done = [w for w in waits if w.operation not in _UNNUMBERED and (w.completed or 0) >= sequence]
            # Some versions print a random number until a call has finished.
            done = [wait for wait in done if (wait.completed or 0) < (wait.sequence or 0)]
            if len(done) > len(calls) and all(wait.operation in SYNCHRONISING for wait in calls.values()):
                return list(calls)
        return []

    def _behind(self) -> list[int]:
        """Returns the ranks that are known to lack a call, unless they may be waiting for another rank."""
        waits = self._log.waits
        numbers = [w.sequence or 0 for w in waits if w.group == WORLD and w.operation not in _UNNUMBERED]
        counts = {rank: own.counts for rank, own in self._ranks.items() if own.counts}
        behind = {rank for rank, own in counts.items() if numbers and max(0, own.enqueued) < min(numbers)}
        has_subgroups = any(w.group not in (None, WORLD) or w.operation in _UNNUMBERED[:2] for w in waits)
        if not has_subgroups and all(w.group_rank in (None, rank) for rank, w in self._waits.items()):
            behind |= self._log.reported_absent
        ranks, unseen = sorted(behind.intersection(self._others)), set(self._unseen()) - behind
        if len(ranks) == 1:  # If the log ends here, the rank's own timeout may be about to come.
            return ranks if (self._log.has_ended and not has_subgroups) or not unseen else []
        is_minority = len(ranks) <= len(self._waits)
        return ranks if is_minority and self._log.has_ended and not (has_subgroups or unseen) else []

    def _late(self) -> list[int]:
        times = {r: (w.logged_at, w) for r, w in self._waits.items() if w.logged_at and w.has_timed_out}
        if self._others or not 1 < len(times) == len(self._waits):
            return []
        *earlier, last = sorted(times, key=lambda rank: times[rank][0])
        (logged_at, wait), gave_up_at = times[last], times[earlier[-1]][0]
        is_same_group = any(times[rank][1].group == wait.group for rank in earlier)
        return [last] * (is_same_group and logged_at - wait.seconds > gave_up_at + CLOCK_ERROR_SECONDS)

    def _gaps(self) -> Iterator[str]:
        """Yields the reasons why nobody is named."""
        if running := [rank for rank in self._others if self._was_running(rank)]:
            yield (
                f"{rank_list(running)} {agree(running, 'was')} still running and logged no timeout. "
                "Such a rank may be to blame, or may have waited in a call that had not timed out yet."
            )
        if stuck := [rank for rank, own in self._ranks.items() if own.is_watchdog_stuck]:
            yield f"The watchdog was stuck on {rank_list(stuck)}, in a CUDA call or for want of the GIL."
        if unknown := sorted(set(self._others) - set(running)):
            yield f"The log does not tell what {rank_list(unknown)} did. Missing lines prove nothing."
        if not self._others:
            yield (
                "All ranks that the log shows were waiting. The cause is on a node whose log is missing, "
                "in the network, in a GPU, or in the order of the calls."
            )

    def _without_finding(self) -> HangVerdict:
        if errors := {rank: own.error for rank, own in self._ranks.items() if own.error}:
            error, ranks = ranks_by_value(errors)[0]
            why = (
                f"{rank_list(ranks)} raised {error.text}{at(error.where)}; no rank stands out from the others"
            )
        elif exits := {rank: _manner(own) for rank, own in self._own_exits().items()}:
            manner, ranks = ranks_by_value(exits)[0]
            why = f"{rank_list(ranks)} {agree(ranks, manner)}, and the log does not show who failed first"
        elif self._log.waits:
            why = f"{self._waiting(())} when a peer went away, and the log does not show which"
        else:
            return HangVerdict(
                doubt="the log has no timeout and no failed rank; it says nothing of the job's pace"
            )
        return HangVerdict(state="failed", doubt=why, notes=(*_explain_root_cause(self._log, ()), _NEXT_TIME))

    def _collectives(self) -> dict[tuple[str | None, int], dict[int, LoggedWait]]:
        """Groups the timeouts that are surely of one collective. An unnamed group must have all ranks."""
        found = defaultdict[tuple[str | None, int], dict[int, LoggedWait]](dict)
        for rank, wait in self._waits.items():
            if (
                wait.sequence
                and wait.operation not in _UNNUMBERED
                and (wait.group or wait.group_rank == rank)
            ):
                found[wait.group, wait.sequence][rank] = wait
        return found

    def _names(self, waits: Mapping[int, LoggedWait]) -> dict[int, str]:
        """Names each rank's call. A rank may not tell the operation, which another one in that call does."""
        told = (wait for wait in waits.values() if wait.group and wait.operation is not Operation.OTHER)
        known: dict[object, LoggedWait] = {(wait.group, wait.sequence): wait for wait in told}
        return {
            rank: _name(wait if wait.operation else known.get((wait.group, wait.sequence), wait))
            for rank, wait in waits.items()
        }

    def _waiting(self, blamed: Collection[int]) -> str:
        waits = {rank: wait for rank, wait in self._waits.items() if rank not in blamed}
        if not waits:
            return f"ranks waited in {_name(self._log.waits[0])}" if self._log.waits else "the job was stuck"
        name, ranks = ranks_by_value(self._names(waits))[0]
        seconds = max(waits[rank].seconds for rank in ranks)
        return f"{rank_list(ranks)} waited{f' {seconds:.0f} s' * (seconds >= 1)} in {name}"

    def _is_common(self, values: Mapping[int, str]) -> bool:
        """What most of the log's ranks do is no one rank's doing. The launcher may have stopped the rest."""
        return 2 * len(ranks_by_value(values)[0][1]) > max(len(self._ranks), self._log.least_size)

    def _was_running(self, rank: int) -> bool:
        own = self._ranks.get(rank)
        return bool(own and (own.counts or own.is_watchdog_stuck or (own.exit and own.exit.is_stopped)))

    def _own_exits(self) -> dict[int, LoggedExit]:
        """Returns the exits of the ranks that have failed by themselves, and have logged no wait."""
        return {r: own for r in self._others if (own := self._exit(r)) and own.code and not own.is_stopped}

    def _unseen(self) -> list[int]:
        return [rank for rank in self._others if rank not in self._ranks]

    def _exit(self, rank: int) -> LoggedExit | None:
        return self._ranks[rank].exit if rank in self._ranks else None

    def _nodes(self, ranks: Sequence[int]) -> tuple[str, ...]:
        return tuple(own.host if (own := self._exit(rank)) else "" for rank in ranks)

    def _who(self, ranks: Sequence[int]) -> str:
        return who(ranks, self._nodes(ranks))


def _name(wait: LoggedWait) -> str:
    operation = "a call" if wait.operation is Operation.OTHER else wait.operation.name
    return operation + f" #{wait.sequence}" * bool(wait.sequence) + f" on {wait.label}" * bool(wait.label)


def _manner(own: LoggedExit) -> str:
    names = {-number.value: number.name for number in signal.Signals}
    return f"was killed by {names[own.code]}" if own.code in names else f"exited with code {own.code}"
