"""Reads what torchrun and srun say of how each rank's process has ended."""

import re
import signal
from dataclasses import dataclass, field

from collexport.analysis.failures.job_log import JobLog, LoggedExit
from collexport.importers.logs.lines import Line
from collexport.importers.trace import MAX_RANKS

KEYWORDS = ("closing signal", "failed (exitcode: ", "  host      : ", "Root Cause (", "srun: error: ")
# The lines of one entry in torchrun's summary come within this many lines of the log.
MAX_GAP_LINES = 50
_CLOSING = re.compile(r"Sending process (\d{1,9}) closing signal")
_FAILED = re.compile(r"(?:\.\d+ (\d+) torch/.{0,200})?failed \(exitcode: -?\d+\) local_rank: \d+ \(pid: \d")
_HOST = re.compile(r"  host      : (\S{1,255})")
_RANK = re.compile(r"  rank      : (\d{1,6}) \(local_rank: (\d{1,6})\)")
_EXIT = re.compile(r"  exitcode  : (-?\d{1,3}) \(pid: (\d{1,9})\)")
_TASKS = re.compile(r"srun: error: (\S{1,255}): tasks? ([\d,-]{1,1000}): (.{1,80})")
_SRUN_CODES = {
    "Aborted": -signal.SIGABRT,
    "Segmentation fault": -signal.SIGSEGV,
    "Bus error": -signal.SIGBUS,
    "Out Of Memory": -signal.SIGKILL,
}


@dataclass
class LauncherLog:
    """Holds the exits of one attempt, which only all its lines together assign to ranks."""

    closed: set[tuple[str, int]] = field(default_factory=set)  # the label and pid of each that it stopped
    agents: set[tuple[str, str]] = field(default_factory=set)  # the torchruns that have seen a failure
    entries: dict[int, LoggedExit] = field(default_factory=dict)  # of torchrun's summaries, by rank
    first_ranks: dict[int, int] = field(default_factory=dict)  # the first rank of each entry's node
    whole_nodes: set[int] = field(default_factory=set)  # the first ranks of those whose summary is complete
    tasks: dict[int, LoggedExit] = field(default_factory=dict)  # of srun

    def add(self, other: "LauncherLog") -> None:
        for name, values in vars(other).items():
            getattr(self, name).update(values)

    def add_exits(self, log: JobLog) -> None:
        closed_pids, pids = {pid for _, pid in self.closed}, {own.pid for own in self.entries.values()}
        for rank, own in self.entries.items():
            # Two nodes may use one pid, and a rank may have ended by itself as it was being stopped.
            is_stopped = own.pid in closed_pids and own.code in (-signal.SIGTERM, -signal.SIGKILL, 0)
            log.ranks[rank].exit = own._replace(is_stopped=is_stopped)
        # Older versions leave the ranks that they have stopped out of the summary.
        unlisted = sum(pid not in pids for _, pid in self.closed)
        log.least_size = min(MAX_RANKS, max(log.least_size, len(self.entries) + unlisted))
        if unlisted and self.whole_nodes and len(self.entries) + unlisted == log.size:
            for rank in set(range(log.size)) - self.entries.keys():
                log.ranks[rank].exit = LoggedExit(None, is_stopped=True)
        # A rank of the node that was neither stopped nor has failed has ended without an error.
        for first in () if unlisted else self.whole_nodes:
            last = max(rank for rank, own_first in self.first_ranks.items() if own_first == first)
            for rank in set(range(first, last)) - self.entries.keys():
                log.ranks[rank].exit = LoggedExit(0, False, host=self.entries[last].host)
        # A task of srun is a rank only if no other launcher runs below it.
        if not (self.agents or self.entries or self.closed) and len(self.tasks) >= max(2, log.size):
            for rank, own in self.tasks.items():
                log.ranks[rank].exit = own


@dataclass
class _Entry:
    host: str = ""
    ranks: tuple[int, int] | None = None  # the global one, and the local one
    is_root_cause: bool = False


class Launchers:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}  # the one that each launcher is printing, by label
        self._lines_left = 0

    @property
    def wants_next(self) -> bool:
        return self._lines_left > 0

    def read(self, line: Line, exits: LauncherLog, log: JobLog) -> bool:
        """Returns whether a launcher has given up with this line, so that a new attempt may follow."""
        self._lines_left -= 1
        text = line.text
        if match := _CLOSING.search(text):
            exits.closed.add((line.label, int(match[1])))
        elif "failed (exitcode" in text and (match := _FAILED.search(text)):
            exits.agents.add((line.label, match[1] or ""))
            log.has_ended = True
            return True
        elif match := _TASKS.search(text):
            exits.tasks.update(dict.fromkeys(_task_numbers(match[2]), _task_exit(match[1], match[3])))
            log.has_ended = True
        elif "Root Cause (first observed failure)" in text:
            self._entries[line.label] = _Entry(is_root_cause=True)
        elif "  : " in text:
            return self._read_entry(line, exits, log)
        return False

    def _read_entry(self, line: Line, exits: LauncherLog, log: JobLog) -> bool:
        entry = self._entries.get(line.label) or _Entry()
        if match := _HOST.search(line.text):
            self._entries[line.label], self._lines_left = (
                _Entry(match[1], None, entry.is_root_cause),
                MAX_GAP_LINES,
            )
        elif (match := _RANK.search(line.text)) and int(match[2]) <= int(match[1]) < MAX_RANKS:
            entry.ranks = int(match[1]), int(match[2])
        elif (match := _EXIT.search(line.text)) and entry.ranks:
            rank, local_rank = entry.ranks
            del self._entries[line.label]
            exits.entries[rank] = LoggedExit(int(match[1]), False, int(match[2]), entry.host)
            exits.first_ranks[rank], log.has_ended = rank - local_rank, True
            if entry.is_root_cause:  # it comes last
                exits.whole_nodes.add(rank - local_rank)
                log.root_causes.add(rank)
            return entry.is_root_cause
        return False


def _task_numbers(text: str) -> list[int]:
    spans = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", text)
    return [n for first, last in spans for n in range(int(first), min(MAX_RANKS, int(last or first) + 1))]


def _task_exit(host: str, how: str) -> LoggedExit:
    """srun does not tell who has sent a SIGKILL, so such a task counts as stopped."""
    if match := re.match(r"Exited with exit code (\d{1,3})", how):
        return LoggedExit(int(match[1]), False, host=host)
    code = next((int(code) for words, code in _SRUN_CODES.items() if how.startswith(words)), None)
    return LoggedExit(code, how.startswith(("Terminated", "Killed")), host=host)
