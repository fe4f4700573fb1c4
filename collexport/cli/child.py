"""Runs a command that gets each signal once, whether that was sent to us alone or to both.

The command stays in our process group, so the terminal, Ctrl-Z and SIGKILL to the group work as without us.
But Ctrl-C, `kill -- -GROUP` and a scheduler then reach it directly, and a second SIGINT would cut its
clean-up short. A signal does not say who else got it, so a third process in the group bears witness.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from collexport.protocol.events import STOP_SIGNALS

PASSED_ON = {*STOP_SIGNALS, signal.SIGQUIT, signal.SIGALRM}
# A scheduler signals a job's processes one after the other.
SAME_SENDING_SECONDS = 0.1
POLL_SECONDS = 0.05
# It inherits the signals blocked, and answers each question with those that have come since the last.
_WITNESS = """
import os, signal
while os.read(0, 1):
    print(*(int(signal.sigwait([number])) for number in signal.sigpending()), flush=True)
"""


class Child:
    """Raises OSError if the command cannot be started."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {
            number: signal.signal(number, lambda number, _: self._received.add(number))
            for number in PASSED_ON
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup, which the command must inherit
        }
        self._witness: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        with suppress(OSError):
            witness = [sys.executable, "-I", "-S", "-c", _WITNESS]
            self._witness = subprocess.Popen(
                witness, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            # MPI launchers and shells hand over descriptors.
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError:
            self.__exit__()
            raise

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        if self._witness is not None:
            self._witness.kill()
            self._witness.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def is_signalled(self) -> bool:
        """Whether a signal has come since the command ended."""
        return bool(self._received)

    def wait(self) -> int:
        """The exit code, negative for a signal."""
        while self._process.poll() is None:
            time.sleep(POLL_SECONDS)
            if self._received:
                time.sleep(SAME_SENDING_SECONDS)
                received, self._received = self._received, set()
                for number in sorted(received - self._got_directly()):
                    self._process.send_signal(number)
        self._received.clear()
        return self._process.returncode

    def _got_directly(self) -> set[int]:
        with suppress(OSError):
            if (witness := self._witness) and witness.stdin and witness.stdout:
                witness.stdin.write(b"?")
                seen = set(map(int, witness.stdout.readline().split()))
                return seen if os.getpgid(self._process.pid) == os.getpgrp() else set()
        return set()
