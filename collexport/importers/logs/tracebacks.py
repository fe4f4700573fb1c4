"""Reads Python's tracebacks, and the stack that NCCL's watchdog prints for a call that has failed."""

import re
from collections import deque

from collexport.analysis.failures.job_log import JobLog, LoggedWait
from collexport.importers.logs import backends
from collexport.importers.logs.lines import Line
from collexport.importers.trace import MAX_RANKS, Frame, call_site, operation_named
from collexport.protocol.events import HandledError, Operation

_HEADER, _STACK_HEADER = KEYWORDS = (
    "Traceback (most recent call last):",
    "Stack trace of the failed collective:",
)
# A traceback that has got no further within this many lines of the log was cut off.
MAX_GAP_LINES = 2000
MAX_FRAMES = 200
_FRAME = re.compile(r' +File "([^"]{1,1000})", line (\d{1,9}), in (\S{1,200})')
_STACK_FRAME = re.compile(r"#\d+ (\S{1,200}) from (\S{1,1000}):(\d{1,9})")
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*[A-Z_]\w*(?::|$)")
# These errors follow from another process's end.
_OF_PEER = re.compile(
    r"Dist(?:Backend|Network|Store)?Error|NCCL (?:[Ee]rror|communicator)|nccl\w+Error|[Gg]loo|TCPStore|"
    r"Connection (?:closed|reset) by peer|Broken pipe|Socket Timeout|mismatch between collectives"
)
_OF_LAUNCHER = re.compile(r"KeyboardInterrupt|SignalException|ChildFailedError|Rendezvous|signal: Terminated")


class Tracebacks:
    """Many ranks may print at once, so each has its own unfinished traceback."""

    def __init__(self) -> None:
        self._frames: dict[int | str, deque[Frame]] = {}  # by rank or label, the outermost first
        self._stack: list[Frame] = []  # of the watchdog's latest stack, the innermost first
        self._stack_of: LoggedWait | None = None
        self._lines_left = 0

    @property
    def wants_next(self) -> bool:
        return self._lines_left > 0 and bool(self._frames or self._stack_of)

    def read(self, line: Line, wait: LoggedWait | None, log: JobLog) -> None:
        """`wait` is the call that this line tells of, if any."""
        if not self.wants_next:
            self._frames.clear()
        self._lines_left -= 1
        self._read_stack(line, log)
        # Torch's hook for an uncaught exception puts a space after the rank. A launcher's prefix has none.
        if line.rank is not None and not line.text.startswith(" "):
            line = line._replace(rank=None, label=f"{line.label}{line.rank}")
        text = line.text if line.rank is None else line.text[1:]
        writer = line.label if line.rank is None else line.rank
        if text.endswith(_HEADER) and "traceback :" not in text and len(self._frames) < MAX_RANKS:
            self._frames[writer], self._lines_left = deque(maxlen=MAX_FRAMES), MAX_GAP_LINES
        elif writer in self._frames and (frame := _FRAME.match(text)):
            self._frames[writer].append(Frame(*frame.groups()))
            self._lines_left = MAX_GAP_LINES
        elif self._frames.get(writer) and _EXCEPTION.match(text):
            _add_exception(line._replace(text=text), list(reversed(self._frames.pop(writer))), wait, log)

    def _read_stack(self, line: Line, log: JobLog) -> None:
        """The stack's lines have no rank. They come in one piece after their header."""
        if self._stack_of and (frame := _STACK_FRAME.match(line.text)) and len(self._stack) < MAX_FRAMES:
            self._stack.append(Frame(frame[2], frame[3], frame[1]))
            self._stack_of.where, self._lines_left = call_site(self._stack), MAX_GAP_LINES
        elif _STACK_HEADER in line.text and line.rank is not None and (waits := log.ranks[line.rank].waits):
            self._stack, self._stack_of, self._lines_left = [], waits[-1], MAX_GAP_LINES
        else:
            self._stack_of = None


def _add_exception(line: Line, frames: list[Frame], wait: LoggedWait | None, log: JobLog) -> None:
    text = line.text[: backends.MAX_ERROR_LENGTH]
    # A backend's errors are RuntimeErrors, which only the rest of the line tells from a rank's own.
    is_vague = not line.is_whole and (":" not in text or text.startswith("RuntimeError"))
    if wait is None and (is_vague or _OF_LAUNCHER.search(text)):
        return
    if wait is None and _OF_PEER.search(line.text):
        wait = backends.add_wait(LoggedWait(False), line, log)
    if wait is not None:
        wait.where = wait.where or call_site(frames)
        called = (operation_named(frame.function) for frame in frames if frame.path.endswith("_c10d.py"))
        wait.operation = wait.operation or next(called, Operation.OTHER)
    elif line.rank is None:
        log.unranked_error = HandledError(text, call_site(frames))
    elif not _has_waited(line.rank, log):
        log.ranks[line.rank].error = log.ranks[line.rank].error or HandledError(text, call_site(frames))


def _has_waited(rank: int, log: JobLog) -> bool:
    """After its call was aborted, a rank goes on with wrong data, and can fail in any way."""
    own = log.ranks[rank]
    return bool(own.waits or (own.counts and own.counts.enqueued > own.counts.completed))
