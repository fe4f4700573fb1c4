"""Runs a command and forwards signals, so that it gets each one once, even if that was sent to both of us.

The command stays in our process group, so the terminal, Ctrl-Z and SIGKILL to the group work as without us.
But Ctrl-C, `kill -- -GROUP` and a scheduler then reach it directly, and a second SIGINT would cut its
clean-up short. We cannot see who else got a signal, so a third process in the group records the group's.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from subprocess import PIPE
from typing import Any

from collexport.processes import is_running, with_descendants
from collexport.protocol.events import STOP_SIGNALS

FORWARDED_SIGNALS = {*STOP_SIGNALS, signal.SIGQUIT, signal.SIGALRM}
# A scheduler signals a job's processes one after the other.
SIGNAL_GRACE_SECONDS = 0.1
POLL_SECONDS = 0.05
# A job that we end gets this long to act on SIGTERM.
KILL_AFTER_SECONDS = 7.0
# The recorder inherits the signals blocked. For each byte that it reads, it prints those that are new.
_RECORDER_SOURCE = """
import os, signal
while os.read(0, 1):
    print(*(int(signal.sigwait([number])) for number in signal.sigpending()), flush=True)
"""


class ChildProcess:
    """A running command. The constructor raises OSError if the command cannot be started."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.is_stopping = False  # it has been asked to end
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {
            number: signal.signal(number, lambda number, _: self._received.add(number))
            for number in FORWARDED_SIGNALS
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup, which the command must inherit
        }
        self._recorder: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
        with suppress(OSError):
            recorder = [sys.executable, "-I", "-S", "-c", _RECORDER_SOURCE]
            self._recorder = subprocess.Popen(recorder, bufsize=0, stdin=PIPE, stdout=PIPE)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            # MPI launchers and shells hand over descriptors.
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.kill()
            self._recorder.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def is_signalled(self) -> bool:
        """This is true if a signal has come since the command ended."""
        return bool(self._received)

    def wait(self, until: Callable[[], object] = lambda: False) -> int | None:
        """Forwards signals. Returns the exit code (negative for a signal), or None once `until` holds."""
        while self._process.poll() is None and not until():
            time.sleep(POLL_SECONDS)
            if self._received:
                time.sleep(SIGNAL_GRACE_SECONDS)
                received, self._received = self._received, set()
                self.is_stopping |= bool(received & {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
                for number in sorted(received - self._delivered_directly()):
                    self._process.send_signal(number)
        self._received.clear()
        return self._process.returncode

    def end(self) -> None:
        """Ends the command with all its descendants. torchrun's ranks have process groups of their own."""
        self.is_stopping, deadline = True, time.monotonic() + KILL_AFTER_SECONDS
        pids = with_descendants(self._process.pid) if self._process.poll() is None else []
        _send(pids, signal.SIGTERM)
        while (pids := list(filter(is_running, pids))) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        _send({each for pid in pids for each in with_descendants(pid)}, signal.SIGKILL)
        self._process.wait()

    def _delivered_directly(self) -> set[int]:
        with suppress(OSError):
            if (recorder := self._recorder) and recorder.stdin and recorder.stdout:
                recorder.stdin.write(b"?")
                seen = set(map(int, recorder.stdout.readline().split()))
                return seen if os.getpgid(self._process.pid) == os.getpgrp() else set()
        return set()


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
