"""Tells the node's agent of SIGTERM and of the exit code, neither of which Python code can do in time.

A handler in Python would not run while the main thread is in a collective. So faulthandler writes to a pipe,
and raises the signal again. A signal that the job handles shows in Python's wake-up pipe.
"""

import ctypes
import faulthandler
import os
import signal
import threading
from contextlib import suppress

from collexport.protocol.local import EXIT_NOTICE, RELEASE_NOTICE


class ExitNotices:
    """Its descriptors and its handler stay for good: removing them could undo what the job has set since."""

    def __init__(self) -> None:
        self._is_registered = self._was_handled = self._awaits_exit = False
        self._write_fd: int | None = None  # always the same number, whichever pipe it leads to
        self._read_fd: int | None = None  # with a reader of our own, a dead agent raises no SIGPIPE
        self._origin = 0
        self._wakeup_pipe: tuple[int, int] | None = None
        self._lock = threading.Lock()  # The senders of two default groups can overlap.

    def install(self) -> None:
        if self._write_fd is not None:
            return
        self._write_fd = os.open(os.devnull, os.O_WRONLY)
        if _is_default():
            faulthandler.register(signal.SIGTERM, self._write_fd, all_threads=False, chain=True)
            self._is_registered = True
        if threading.current_thread() is threading.main_thread():
            self._wakeup_pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            if (theirs := signal.set_wakeup_fd(self._wakeup_pipe[1], warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(theirs)

    def new_pipe(self, origin: int) -> int | None:
        """Release the agent that has had the notices so far, and return a descriptor for the next.

        `origin` is that of the session which asks. One that is older than the latest gets nothing.
        """
        if self._write_fd is None or origin < self._origin:
            return None
        self._origin = origin
        read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with self._lock:
            with suppress(OSError):
                os.write(self._write_fd, RELEASE_NOTICE)
            self._lead_to(write_fd, os.dup(read_fd))
        return read_fd

    def got_sigterm(self) -> bool | None:
        """Returns None if the agent would not learn of it, as once the job restores the default action."""
        with suppress(OSError):
            if self._wakeup_pipe is not None:
                self._was_handled |= signal.SIGTERM in os.read(self._wakeup_pipe[0], 4096)
        return self._was_handled or (False if self._is_registered and not _is_default() else None)

    def send_exit_code(self) -> None:
        """Call this when the job's own code has ended. Before Linux 6.15, only the parent gets the code.

        The C library passes the code to a function that is registered with `on_exit`. `fputc` has just that
        signature, so it appends the code to a buffered notice, and `exit` flushes that as its last act.
        """
        if self._read_fd is None or self._write_fd is None or self._awaits_exit:
            return
        self._awaits_exit = True
        with suppress(AttributeError, OSError):  # Only glibc has `on_exit`.
            libc = ctypes.CDLL(None)
            on_exit, libc.fdopen.restype = libc.on_exit, ctypes.c_void_p
            if stream := ctypes.c_void_p(libc.fdopen(self._write_fd, b"w")):
                libc.fwrite(EXIT_NOTICE, ctypes.c_size_t(1), ctypes.c_size_t(len(EXIT_NOTICE)), stream)
                on_exit(libc.fputc, stream)

    def after_fork(self) -> None:
        """The end of a forked worker says nothing about the rank."""
        self._lock = threading.Lock()
        if self._read_fd is not None:
            self._lead_to(os.open(os.devnull, os.O_WRONLY), None)
        if pipe := self._wakeup_pipe:
            self._wakeup_pipe = None
            if (theirs := signal.set_wakeup_fd(-1)) != pipe[1]:
                signal.set_wakeup_fd(theirs)

    def _lead_to(self, write_fd: int, read_fd: int | None) -> None:
        assert self._write_fd is not None
        os.dup2(write_fd, self._write_fd, inheritable=False)
        os.close(write_fd)
        before, self._read_fd = self._read_fd, read_fd
        if before is not None:
            os.close(before)


def _is_default() -> bool:
    """Asks the kernel, since `signal.getsignal` does not know of handlers that C code has installed."""
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get_handler(signal.SIGTERM) is None


exit_notices = ExitNotices()
