"""Reads the shared memory, the CPU time and the exit code of the ranks on the hub's own node."""

import asyncio
import fcntl
import mmap
import os
import secrets
import socket
import struct
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from collexport.hub.api.limits import Refused
from collexport.protocol.events import (
    COMPUTING_SHARE,
    EXPECT,
    UNEXPECT,
    Batch,
    Event,
    ExitInfo,
    Group,
    JobInfo,
    RankIdentity,
)
from collexport.protocol.ring import EXIT_INFO, IDENTITY, RingView

# A rank sends at once after connecting.
SEND_SECONDS = 0.5
_FIELD = Event._fields.index
# These are from <linux/pidfd.h>. Since Linux 6.15, a pidfd gives the exit status of a reaped process.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")  # mask, exit status
_PROCESS_CPU_CLOCK = 2  # the low bits of the clock id that clock_getcpuclockid gives
_EXIT_STATUS_FIELD = 49  # in /proc/PID/stat, after the command's name


class LocalRank:
    """A rank's ring and process. Raises OSError, TypeError or ValueError if the descriptors are not those."""

    def __init__(self, ring_fd: int, pidfd: int | None) -> None:
        self.pidfd = pidfd
        self.gone_ns: int | None = None
        self.exit_code: int | None = None  # negative for a signal
        self._awake: tuple[int, int] = 0, 0  # when it was last measured, and the result
        self._view = RingView(mmap.mmap(ring_fd, 0, access=mmap.ACCESS_READ))
        job, source = self._view.rank_info.get(IDENTITY)
        self.job, self.source = JobInfo(**job), RankIdentity(**source)

    def note_exit(self, now_ns: int) -> None:
        self.gone_ns = now_ns
        # /proc has the status until the parent reaps the process, and the pidfd only from then on.
        status = self._status_from_proc()
        status = self._status_from_pidfd() if status is None else status
        with suppress(ValueError):
            self.exit_code = None if status is None else os.waitstatus_to_exitcode(status)

    def has_computed(self, now_ns: int) -> bool:
        """Return whether the process has used a core since the last call."""
        then_ns, before_ns = self._awake
        with suppress(OSError), open(f"/proc/{self.source.pid}/schedstat", "rb") as file:
            # On a crowded node, work is mostly the main thread's wait for a core.
            run_queue_ns = int(file.read().split()[1])
            cpu_ns = time.clock_gettime_ns(~self.source.pid << 3 | _PROCESS_CPU_CLOCK)
            self._awake = now_ns, cpu_ns + run_queue_ns
        return self._awake[1] - before_ns > COMPUTING_SHARE * (now_ns - then_ns)

    def unsent(self, latest: Batch | None, position: int, now_ns: int) -> Batch:
        """Return the events queued from `position` on, as the batch that would follow `latest`."""
        view = self._view
        farewell = view.rank_info.get(EXIT_INFO)
        columns = view.read(position, limit=2**20)
        batch = latest or Batch(job=self.job, source=self.source, until_ns=0, position=0, columns=())
        marks = [phase for phase in columns[_FIELD("phase")] if phase in (EXPECT, UNEXPECT)]
        groups = map(view.groups.get, set(columns[_FIELD("group")]))
        descriptions = map(view.metadata, set(columns[_FIELD("description")]))
        return replace(
            batch,
            until_ns=now_ns,
            position=position,
            columns=columns + [array("q", [count]) * len(columns[0]) for count in batch.gc_collections],
            groups=[Group(*group) for group in groups if group],
            descriptions=list(filter(None, descriptions)),
            pauses=(),
            samples=(),
            steps=(),
            worker_starts=(),
            native_run_queue_ns=None,
            dropped=view.dropped,
            expects_wait=marks[-1] == EXPECT if marks else batch.expects_wait,
            is_connecting=batch.is_connecting and not len(columns[0]),
            stack=None,
            farewell=farewell and ExitInfo(*farewell),
        )

    def _status_from_proc(self) -> int | None:
        with suppress(OSError, IndexError), open(f"/proc/{self.source.pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            return int(fields[_EXIT_STATUS_FIELD]) if fields[0] == b"Z" else None
        return None

    def _status_from_pidfd(self) -> int | None:
        with suppress(OSError):
            info = fcntl.ioctl(self.pidfd or -1, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            mask, status = _PIDFD_INFO.unpack(info)
            return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None


def accept_local_ranks(listener: socket.socket, token: str, add: Callable[[LocalRank, int], None]) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)

    def on_exit(rank: LocalRank, pidfd: int) -> None:
        rank.note_exit(time.monotonic_ns())
        loop.remove_reader(pidfd)
        os.close(pidfd)

    def admit(fds: list[int]) -> None:
        rank = LocalRank(fds[0], fds[1] if len(fds) > 1 else None)
        add(rank, time.monotonic_ns())
        if rank.pidfd is not None:
            fds.remove(rank.pidfd)
            loop.add_reader(rank.pidfd, on_exit, rank, rank.pidfd)

    def on_connection() -> None:
        fds: list[int] = []
        with suppress(OSError, Refused, TypeError, ValueError), listener.accept()[0] as connection:
            connection.settimeout(SEND_SECONDS)
            sent_token, fds, _, _ = socket.recv_fds(connection, 256, 2)
            if fds and secrets.compare_digest(sent_token, token.encode()):
                admit(fds)
        for fd in fds:
            os.close(fd)

    loop.add_reader(listener, on_connection)
