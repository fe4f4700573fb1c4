"""Watches a rank's process from outside: how it ends, whether it computes, and what it has left unsent."""

import asyncio
import fcntl
import mmap
import os
import struct
import time
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from collexport import processes
from collexport.protocol import local
from collexport.protocol.events import (
    COMPUTING_SHARE,
    GENERATIONS,
    Batch,
    Event,
    ExitInfo,
    Group,
    JobInfo,
    RankIdentity,
)
from collexport.protocol.ring import EXIT_INFO, RingView

_FIELD = Event._fields.index
# These are from <linux/pidfd.h>. Since Linux 6.15, a pidfd gives the exit status of a reaped process.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")  # mask, exit status
_PROCESS_CPU_CLOCK = 2  # the low bits of the clock id that clock_getcpuclockid gives
_EXIT_STATUS_FIELD = 49  # in /proc/PID/stat, after the command's name


class RankProcess:
    def __init__(
        self, hello: local.Hello, descriptors: Mapping[str, int], on_news: Callable[[], None]
    ) -> None:
        """It takes over the descriptors. `on_news` is called when the process ends or gets SIGTERM."""
        self.job, self.source = JobInfo(**hello.job), RankIdentity(**hello.source)
        self.gone_ns: int | None = None
        self.exit_code: int | None = None  # negative for a signal
        self.got_sigterm = False
        self.is_released = False  # the rank no longer needs this agent to see its end
        self._descriptors = dict(descriptors)
        self._on_news = on_news
        self._awake: tuple[int, int] = 0, 0  # when it was last measured, and the result
        self._notices = b""
        self._view: RingView | None = None
        if (ring_fd := self._descriptors.pop("ring", None)) is not None:
            self._view = RingView(mmap.mmap(ring_fd, 0, access=mmap.ACCESS_READ))
            os.close(ring_fd)
        self._loop = asyncio.get_running_loop()
        for name, on_readable in (("notices", self._read_notices), ("process", self._note_exit)):
            if name in self._descriptors:
                self._loop.add_reader(self._descriptors[name], on_readable)

    def check(self) -> None:
        """Without a pidfd, as before Linux 5.3, only asking shows that the process has gone."""
        if "process" not in self._descriptors and not processes.is_running(self.source.pid):
            self._note_exit()

    def close(self) -> None:
        for name in list(self._descriptors):
            self._close(name)

    def has_computed(self, now_ns: int) -> bool:
        """Return whether the process has used a core since the last call."""
        then_ns, before_ns = self._awake
        with suppress(OSError), open(f"/proc/{self.source.pid}/schedstat", "rb") as file:
            # On a crowded node, work is mostly the main thread's wait for a core.
            run_queue_ns = int(file.read().split()[1])
            cpu_ns = time.clock_gettime_ns(~self.source.pid << 3 | _PROCESS_CPU_CLOCK)
            self._awake = now_ns, cpu_ns + run_queue_ns
        return then_ns > 0 and self._awake[1] - before_ns > COMPUTING_SHARE * (now_ns - then_ns)

    def unsent(self, position: int, now_ns: int) -> Batch:
        """Return what the rank's memory holds from `position` on. Its events have no GC counts."""
        columns = [()] * len(Event._fields)
        empty = Batch(job=self.job, source=self.source, until_ns=now_ns, position=position, columns=columns)
        if (view := self._view) is None:
            return empty
        farewell, read = view.rank_info.get(EXIT_INFO), view.read(position, limit=2**20)
        groups = map(view.groups.get, set(read[_FIELD("group")]))
        return replace(
            empty,
            columns=read + [array("q", [0]) * len(read[0]) for _ in GENERATIONS],
            groups=[Group(*group) for group in groups if group],
            descriptions=list(filter(None, map(view.metadata, set(read[_FIELD("description")])))),
            dropped=view.dropped,
            farewell=farewell and ExitInfo(*farewell),
        )

    def _read_notices(self) -> None:
        data = self._take_notices()
        if not data:
            self._close("notices")
        # As a process ends, its descriptors close well before the kernel has freed all that it had.
        is_dying = not data and not self.is_released and self._status_from_proc() is not None
        if self.exit_code is not None or is_dying:
            self._note_exit()

    def _take_notices(self) -> bytes:
        data = b""
        with suppress(KeyError, OSError):
            data = os.read(self._descriptors["notices"], 2**16)
        self._notices = self._notices[-len(local.SIGTERM_NOTICE) :] + data
        self.is_released |= local.RELEASE_NOTICE in self._notices
        if code := self._notices.partition(local.EXIT_NOTICE)[2]:
            self.exit_code = code[0]
        if not self.got_sigterm and local.SIGTERM_NOTICE in self._notices:
            self.got_sigterm = True
            self._on_news()
        return data

    def _note_exit(self) -> None:
        if self.gone_ns is not None:
            return
        self.gone_ns = time.monotonic_ns()
        self._take_notices()
        # /proc has the status until the parent reaps the process, and the pidfd only from then on.
        status = self._status_from_proc()
        status = self._status_from_pidfd() if status is None else status
        with suppress(ValueError):
            self.exit_code = self.exit_code if status is None else os.waitstatus_to_exitcode(status)
        self.close()
        self._on_news()

    def _close(self, name: str) -> None:
        self._loop.remove_reader(descriptor := self._descriptors.pop(name))
        os.close(descriptor)

    def _status_from_proc(self) -> int | None:
        with suppress(OSError, IndexError), open(f"/proc/{self.source.pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            return int(fields[_EXIT_STATUS_FIELD]) if fields[0] == b"Z" else None
        return None

    def _status_from_pidfd(self) -> int | None:
        with suppress(KeyError, OSError):
            request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            mask, status = _PIDFD_INFO.unpack(
                fcntl.ioctl(self._descriptors["process"], _PIDFD_GET_INFO, request)
            )
            return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None
