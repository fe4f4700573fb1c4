"""Reads what ProcessGroupNCCL (since torch 2.1), nccl2 and gloo print when a call fails."""

import re
from collections.abc import Callable

from collexport.analysis.failures.job_log import WORLD, GroupCounts, JobLog, LoggedWait
from collexport.importers.logs.lines import Line
from collexport.importers.trace import MAX_RANKS, operation_named
from collexport.protocol.events import HandledError

KEYWORDS = (
    "atchdog",
    "ast enqueued",
    "timed out after",
    "gloo/transport",
    "collective #",
    "monitoredBarrier",
)
OPENING_KEYWORDS = (" nranks ",)
# A rank reports each of its unfinished calls. Only the first ones tell where it was stuck.
MAX_WAITS = 4
MAX_ERROR_LENGTH = 300

_N = "[0-9]{1,18}"
_TIME = re.compile(r"\[[EWF](\d{1,2})(\d\d) (\d\d):(\d\d):(\d\d)\.")
_GROUP = re.compile(
    rf"\[PG (?:ID {_N} PG GUID (?P<name>\w+)|(?P<local>{_N}))? ?"
    rf"(?:\((?P<label>[^()]{{0,80}})\))? ?Rank (?P<rank>{_N})\]"
)
_SIGNAL_SOURCE = re.compile(r"timeout from +rank (\d{1,6}) ")
_TIMEOUT = re.compile(
    rf"(?:Rank (?P<rank>{_N})\] )?Watchdog caught collective operation timeout: WorkNCCL\("
    rf"(?:SeqNum=(?P<sequence>{_N}), )?OpType=(?P<operation>\w+),"
    rf"(?: NumelIn=(?P<input>{_N}), NumelOut=(?P<output>{_N}),)?(?:[^)]*\)=\d+\) ran for (?P<ms>{_N}) m)?"
)
_STATUS = re.compile(
    rf"(?:watchdog at work(?: sequence id)?|(?P<timeout>Timeout) at NCCL work): (?P<sequence>{_N})[, ]"
    rf"(?:.{{0,200}}last completed (?:NCCL )?work: (?P<completed>-?{_N})\b)?"
)
_COUNTS = re.compile(r"Last enqueued NCCL work: (-?\d{1,18}), last completed NCCL work: (-?\d{1,18})\.")
_NCCL2_TIMEOUT = re.compile(
    rf"\[TC\]\[rank=({_N})\]\[name=([^\]]{{0,80}})\] Operation timed out after ({_N}) ms"
)
_OTHER_TIMEOUT = re.compile(
    rf"Timed out waiting (?P<ms>{_N})ms for |Watchdog caught collective operation timeout|"
    r"gloo/transport\S{0,80} (?:Read|Write) timeout|Application timeout caused pair closure"
)
_PEER_GONE = re.compile(
    r"gloo/transport\S{0,80} .{0,80}(?:by peer|Read error|Broken pipe|"
    r"Socket (?:unexpectedly )?closed|op\.nbytes)|"
    r"terminated with exception: .{0,80}NCCL (?:error|communicator)|reached monitoredBarrier, but"
)
_DEVICE_ERROR = re.compile(r"watchdog thread terminated with exception: ((?:CUDA|HIP) error.*)")
_NOT_JOINED = re.compile(r"\[([\d, ]{1,60000})\] finished collective #\d+, but didn't join")
_BARRIER = re.compile(rf"Ranks? ([\d, ]{{1,60000}}) failed to pass monitoredBarrier in ({_N}) ms")
_SIZE = re.compile(r"NCCL INFO .{0,200} nranks (\d{1,6})\b")
_GAVE_UP = re.compile(r"thread terminated with exception|Aborting process on rank")


def read(line: Line, log: JobLog) -> LoggedWait | None:
    """Adds what the line says to the log. Returns the call, if the line tells of one that has failed."""
    text = line.text
    if not any(keyword in text for keyword in (*KEYWORDS, *OPENING_KEYWORDS, "imed out", "imeout caused")):
        return None
    log.has_ended |= bool(_GAVE_UP.search(text))
    for pattern in (_SIZE, _SIGNAL_SOURCE):
        if (match := pattern.search(text)) and int(match[1]) < MAX_RANKS:
            log.least_size = max(log.least_size, int(match[1]) + (pattern is _SIGNAL_SOURCE))
    if match := _NOT_JOINED.search(text):
        _add_absent(match[1], log)
    if line.rank is not None:
        _read_state(text, line.rank, log)
    for pattern, parse in _WAITS:
        if match := pattern.search(text):
            if pattern is _BARRIER and not line.rank:
                _add_absent(match[1], log)
            return add_wait(parse(match), line, log)
    return None


def add_wait(wait: LoggedWait, line: Line, log: JobLog) -> LoggedWait:
    """A call is printed up to three times, each time with other parts. Returns the one entry for it."""
    if time := _TIME.search(line.text):
        month, day, hour, minute, second = map(int, time.groups())
        wait.logged_at = (((31 * month + day) * 24 + hour) * 60 + minute) * 60 + second
    if line.rank is None:
        waits = log.unranked_waits
        same = [
            w
            for w in waits[-(MAX_WAITS**4) :]
            if wait.group_rank is not None and w.group_rank == wait.group_rank
        ]
    else:
        same = waits = log.ranks[line.rank].waits
    for known in same:
        if wait.sequence in (None, known.sequence):
            for name, value in vars(wait).items():
                setattr(known, name, getattr(known, name) or value or getattr(known, name))
            known.group_rank = wait.group_rank if known.group_rank is None else known.group_rank
            return known
    if len(waits) < (MAX_RANKS if line.rank is None else MAX_WAITS):
        waits.append(wait)
    return wait


def _read_state(text: str, rank: int, log: JobLog) -> None:
    if (match := _COUNTS.search(text)) and "dump" in text:
        group = _GROUP.search(text)
        if group is None or _with_group(LoggedWait(False), text).group == WORLD:
            log.ranks[rank].counts = log.ranks[rank].counts or GroupCounts(*map(int, match.groups()))
    elif "watchdog got stuck for" in text:
        log.ranks[rank].is_watchdog_stuck = True
    elif (match := _DEVICE_ERROR.search(text)) and not (own := log.ranks[rank]).waits:
        own.error = own.error or HandledError(match[1][:MAX_ERROR_LENGTH], None)


def _timeout(match: re.Match[str]) -> LoggedWait:
    sequence, rank = (int(text) if text else None for text in match.group("sequence", "rank"))
    wait = LoggedWait(True, operation_named(match["operation"]), sequence, group_rank=rank)
    wait.elements = match["input"] and f"{int(match['input']):,} elements"
    wait.seconds = int(match["ms"] or 0) / 1000
    return _with_group(wait, match.string)


def _status(match: re.Match[str]) -> LoggedWait:
    completed = int(match["completed"]) if match["completed"] else None
    wait = LoggedWait(bool(match["timeout"]), sequence=int(match["sequence"]), completed=completed)
    return _with_group(wait, match.string)


def _with_group(wait: LoggedWait, text: str) -> LoggedWait:
    """Before torch 2.5 a group has only a number within the process, which names none but the default."""
    if group := _GROUP.search(text):
        wait.group = group["name"] or (WORLD if group["local"] == WORLD else None)
        wait.label = _label(group["name"] or group["local"] or "", group["label"])
        wait.group_rank = int(group["rank"])
    return wait


def _nccl2_timeout(match: re.Match[str]) -> LoggedWait:
    rank, name, milliseconds = match.groups()
    return LoggedWait(
        True, group=name, label=_label(name), group_rank=int(rank), seconds=int(milliseconds) / 1000
    )


def _label(name: str, description: str | None = None) -> str:
    if name == WORLD or not name:
        return "world" * bool(name)
    return f"group {name}" + f" ({description})" * (description not in (None, "", "undefined"))


def _add_absent(numbers: str, log: JobLog) -> None:
    log.reported_absent.update(rank for rank in map(int, re.findall(r"\d{1,6}", numbers)) if rank < MAX_RANKS)
    log.least_size = max(log.least_size, max(log.reported_absent, default=-1) + 1)


_WAITS: list[tuple[re.Pattern[str], Callable[[re.Match[str]], LoggedWait]]] = [
    (_TIMEOUT, _timeout),
    (_STATUS, _status),
    (_NCCL2_TIMEOUT, _nccl2_timeout),
    (_BARRIER, lambda match: LoggedWait(True, operation_named("barrier"), seconds=int(match[2]) / 1000)),
    (_OTHER_TIMEOUT, lambda match: LoggedWait(True, seconds=int(match["ms"] or 0) / 1000)),
    (_PEER_GONE, lambda match: LoggedWait(False)),
]
