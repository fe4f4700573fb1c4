"""Reads a job's logs, and merges what they say of its last attempt into one JobLog."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from collexport.analysis.failures.job_log import JobLog, RankLog
from collexport.importers.logs import backends, launchers, tracebacks
from collexport.importers.logs.launchers import LauncherLog
from collexport.importers.logs.lines import lines_with
from collexport.importers.text_file import TextFile, checked_size
from collexport.importers.trace import MAX_RANKS
from collexport.reader_types import Progress, UnreadableInput, no_progress

_KEYWORDS = (*backends.KEYWORDS, *tracebacks.KEYWORDS, *launchers.KEYWORDS)
_OF_A_JOB = re.compile(
    r"\[rank\d+\]|NCCL (?:INFO|WARN|version)|\[Gloo\]|torch[./]distributed[./](?:run|elastic)"
)
_ATTEMPT_FOLDER = re.compile(r"attempt_(\d{1,9})")


@dataclass
class _Part:
    """Holds what some lines of one attempt say."""

    log: JobLog = field(default_factory=JobLog)
    exits: LauncherLog = field(default_factory=LauncherLog)

    def add(self, other: "_Part") -> None:
        log, more = self.log, other.log
        for rank, own in more.ranks.items():
            known = log.ranks[rank]
            known.error = known.error or (None if known.waits else own.error)
            known.waits = known.waits or own.waits
            known.counts = known.counts or own.counts
            known.is_watchdog_stuck |= own.is_watchdog_stuck
        log.least_size = max(log.least_size, more.least_size)
        log.reported_absent |= more.reported_absent
        log.root_causes |= more.root_causes
        log.has_ended |= more.has_ended
        log.unranked_waits += more.unranked_waits
        log.unranked_error = more.unranked_error or log.unranked_error
        self.exits.add(other.exits)

    def is_other_run(self, other: "_Part") -> bool:
        """Returns whether some rank has ended in both, and in different ways."""
        ranks, entries = self.log.ranks, self.exits.entries
        return any(
            rank in ranks and _differ(ranks[rank], own) for rank, own in other.log.ranks.items()
        ) or any(entries.get(rank, own) != own for rank, own in other.exits.entries.items())

    def is_over_before(self, later: "_Part") -> bool:
        """Returns whether the lines that follow in the same file are of a new attempt."""
        has_failed_again = any(pid for _, pid in self.exits.agents & later.exits.agents)
        has_ended = [*self.exits.entries, *(rank for rank, own in self.log.ranks.items() if _has_raised(own))]
        goes_on = any(own.error or own.waits for rank in has_ended if (own := later.log.ranks.get(rank)))
        return has_failed_again or goes_on or self.is_other_run(later)


def _has_raised(own: RankLog) -> bool:
    """An exception is printed once. A watchdog, which knows the rank in the group, repeats its message."""
    return bool(own.error or (own.waits and own.waits[0].group_rank is None and own.waits[0].where))


def _differ(one: RankLog, other: RankLog) -> bool:
    if one.waits and other.waits:
        first, second = sorted((one.waits[0], other.waits[0]), key=lambda wait: wait.logged_at or 0)
        # A wait that began after the other had failed is not of the same process.
        if first.logged_at and second.logged_at and second.seconds:
            return second.logged_at - second.seconds > first.logged_at and first.seconds != second.seconds
    return bool(
        one.error and other.error and one.error.where and other.error.where and one.error != other.error
    )


def is_of_a_job(path: Path) -> bool:
    """Returns whether the file begins like the log of a PyTorch job, whatever has become of that."""
    return bool(_OF_A_JOB.search(TextFile(path).head()))


def read(paths: Sequence[Path], progress: Progress = no_progress) -> JobLog:
    attempts = {
        path: int(match[1]) for path in paths if (match := _ATTEMPT_FOLDER.fullmatch(path.parent.parent.name))
    }
    last_attempt = max(attempts.values(), default=0)
    sizes = {path: checked_size(path) for path in paths if attempts.get(path, last_attempt) == last_attempt}
    whole, notes, earlier = _Part(), [], last_attempt
    done, total, parts = 0, max(1, sum(sizes.values())), dict[Path, _Part]()

    def on_read(position: int) -> None:
        progress("reading", (done + position) / total)

    for path, size in sizes.items():
        file = TextFile(path)
        part, restarts = _read_file(file, on_read)
        if whole.is_other_run(part):
            other = next((known for known, own in parts.items() if own.is_other_run(part)), paths[0])
            raise UnreadableInput(f"{other} and {path} are logs of different runs. Give the logs of one.")
        whole.add(part)
        parts[path], done, earlier = part, done + size, max(earlier, restarts)
        notes += [f"{path.name} is cut off or damaged. What is readable was used."] * file.is_cut_off
    whole.exits.add_exits(whole.log)
    notes += _assign_unranked(whole.log)
    notes += [f"The log has {earlier + 1} attempts. This is the last one that failed."] * bool(earlier)
    return replace(whole.log, notes=notes)


def _read_file(file: TextFile, on_read: Callable[[int], None]) -> tuple[_Part, int]:
    """Returns the file's last attempt, and the number of those before it."""
    stacks, ends = tracebacks.Tracebacks(), launchers.Launchers()
    attempt, part, restarts = _Part(), _Part(), 0

    def close_part() -> None:
        nonlocal attempt, part, restarts
        if attempt.is_over_before(part):
            attempt, restarts = _Part(), restarts + 1
        attempt.add(part)
        part = _Part()

    for line in lines_with(
        _KEYWORDS,
        backends.OPENING_KEYWORDS,
        file.blocks(on_read),
        lambda: stacks.wants_next or ends.wants_next,
    ):
        stacks.read(line, backends.read(line, part.log), part.log)
        if ends.read(line, part.exits, part.log):
            close_part()
    close_part()
    return attempt, restarts


def _assign_unranked(log: JobLog) -> list[str]:
    """Finds the ranks of waits that were logged without one, as by torch 2.1. Returns a note on how."""
    waits = log.unranked_waits
    if not waits or any(own.waits for own in log.ranks.values()):
        log.unranked_waits = []  # they only repeat what the ranks have said
        return []
    failed = [
        rank for rank, own in log.ranks.items() if own.exit and own.exit.code and not own.exit.is_stopped
    ]
    numbered = {wait.group_rank: wait for wait in reversed(waits) if wait.group_rank is not None}
    is_one_call = len({(wait.group, wait.sequence) for wait in numbered.values()}) == 1
    if is_one_call and numbered.keys() >= set(failed) and max(numbered) < MAX_RANKS:
        assigned, how = numbered, "its number within the group was taken for that"
    elif len(failed) == len(waits) and not log.unranked_error:
        vague = replace(waits[0], group_rank=None, sequence=None, has_timed_out=log.has_timeout)
        assigned, how = (
            dict.fromkeys(failed, vague),
            "the ranks that the launcher saw fail were taken for them",
        )
    else:
        return []
    for rank, wait in assigned.items():
        log.ranks[rank].waits.append(wait)
    log.unranked_waits = []
    return [f"The messages do not have the global rank, so {how}."]
