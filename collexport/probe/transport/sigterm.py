"""Lets the hub tell a stop by SIGTERM from a kill. It does not change what the signal does to the job.

A handler in Python would not run while the main thread is in a collective. So faulthandler writes to the
hub's connection, and raises the signal again. A signal that the job handles shows in Python's wake-up pipe.
"""

import ctypes
import faulthandler
import os
import signal
import socket
import threading
from contextlib import suppress


class SigtermWatch:
    """Its descriptors and its handler stay for good: removing them could undo what the job has set since."""

    def __init__(self) -> None:
        self._is_installed = self._was_handled = False
        self._notice_fd: int | None = None  # faulthandler writes here
        self._target: socket.socket | None = None  # the connection that `_notice_fd` is a copy of
        self._wakeup_pipe: tuple[int, int] | None = None
        self._lock = threading.Lock()  # The senders of two default groups can overlap.

    def install(self) -> None:
        if self._is_installed:
            return
        self._is_installed = True
        if _is_default() and signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
            self._notice_fd = os.open(os.devnull, os.O_WRONLY)
            faulthandler.register(signal.SIGTERM, self._notice_fd, all_threads=False, chain=True)
        if threading.current_thread() is threading.main_thread():
            self._wakeup_pipe = os.pipe()
            for fd in self._wakeup_pipe:
                os.set_blocking(fd, False)
            if (theirs := signal.set_wakeup_fd(self._wakeup_pipe[1], warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(theirs)

    def got_sigterm(self) -> bool | None:
        """Returns None if the hub would not learn of it, as once the job has restored the default action."""
        with suppress(OSError):
            if self._wakeup_pipe is not None:
                self._was_handled |= signal.SIGTERM in os.read(self._wakeup_pipe[0], 4096)
        return self._was_handled or (None if self._target is None or _is_default() else False)

    def notify_on(self, connection: socket.socket) -> None:
        with self._lock:
            if self._notice_fd is not None and connection is not self._target:
                os.dup2(connection.fileno(), self._notice_fd, inheritable=False)
                self._target = connection

    def release(self, connection: socket.socket | None) -> None:
        """Call this before a connection is closed, since our copy would keep it open."""
        with self._lock:
            if self._notice_fd is not None and connection is not None and connection is self._target:
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._notice_fd, inheritable=False)
                self._target = None

    def after_fork(self) -> None:
        """A signal to a forked worker says nothing about the rank."""
        self._lock = threading.Lock()
        self.release(self._target)
        if pipe := self._wakeup_pipe:
            self._wakeup_pipe = None
            if (theirs := signal.set_wakeup_fd(-1)) != pipe[1]:
                signal.set_wakeup_fd(theirs)


def _is_default() -> bool:
    """Asks the kernel, since `signal.getsignal` does not know of handlers that C code has installed."""
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get_handler(signal.SIGTERM) is None


sigterm = SigtermWatch()
