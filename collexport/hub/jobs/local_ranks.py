"""A rank on the hub's own node, which has handed over its memory and a descriptor of its process."""

import fcntl
import mmap
import os
import struct
from array import array
from contextlib import suppress
from dataclasses import replace

from collexport.protocol.events import (
    EXPECT,
    UNEXPECT,
    Batch,
    CallMetadata,
    Event,
    ExitInfo,
    Group,
    JobInfo,
    RankIdentity,
)
from collexport.protocol.ring import FAREWELL, IDENTITY, RingView

_FIELD = Event._fields.index
# From <linux/pidfd.h>: since Linux 6.15 a pidfd tells how its process ended, even after that has been reaped.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")  # mask, exit status
_EXIT_STATUS_FIELD = 49  # in /proc/PID/stat, after the command's name


class LocalRank:
    """Raises OSError, TypeError or ValueError if the descriptors are not a rank's."""

    def __init__(self, ring_fd: int, pidfd: int | None) -> None:
        self.pidfd = pidfd
        self.gone_ns: int | None = None
        self.exit_code: int | None = None  # negative for a signal
        self._view = RingView(mmap.mmap(ring_fd, 0, access=mmap.ACCESS_READ))
        job, source = self._view.about.get(IDENTITY)
        self.job, self.source = JobInfo(**job), RankIdentity(**source)

    def note_exit(self, now_ns: int) -> None:
        self.gone_ns = now_ns
        # Its parent may reap it at any moment; the pidfd knows only from then on.
        status = self._status_from_proc()
        status = self._status_from_pidfd() if status is None else status
        with suppress(ValueError):
            self.exit_code = None if status is None else os.waitstatus_to_exitcode(status)

    def unsent(self, latest: Batch | None, position: int, now_ns: int) -> Batch:
        """What the rank has queued from `position` on, as the batch that it would send after `latest`."""
        view = self._view
        farewell = view.about.get(FAREWELL)
        columns = view.read(position, limit=2**20)
        batch = latest or Batch(job=self.job, source=self.source, until_ns=0, position=0, columns=())
        marks = [phase for phase in columns[_FIELD("phase")] if phase in (EXPECT, UNEXPECT)]
        groups = map(view.groups.get, set(columns[_FIELD("group")]))
        descriptions = map(view.descriptions.get, set(columns[_FIELD("description")]))
        return replace(
            batch,
            until_ns=now_ns,
            position=position,
            columns=columns + [array("q", [count]) * len(columns[0]) for count in batch.gc_collections],
            groups=[Group(*group) for group in groups if group],
            descriptions=[CallMetadata(*description) for description in descriptions if description],
            pauses=(),
            samples=(),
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
