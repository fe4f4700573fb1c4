"""The probe's state that lives as long as the default group, across any `disable()` and `enable()`."""

import os
import secrets
import socket

from collexport.probe.capture import install, work_tracking
from collexport.probe.capture.state import capture_state
from collexport.probe.device import graphs, waits
from collexport.probe.device.timer import timer
from collexport.probe.transport.store_lookup import StoreLookup
from collexport.protocol.events import Joining
from collexport.protocol.shared_memory_marker import NodeMarker
from collexport.settings import Settings

_inherited: list["World"] = []


def set_timing(timing: str) -> None:
    timer.mode = timing
    graphs.watch(timing)


class World:
    def __init__(
        self,
        rank: int,
        size: int,
        store: object,
        backends: set[str],
        joining: Joining | None,
        settings: Settings,
    ) -> None:
        self.rank = rank
        self.size = size
        self.backends = backends  # of the groups that hold all ranks
        self.joining = joining  # while the rank is in `init_process_group`
        self.member = secrets.token_hex(8)
        self.store = StoreLookup(store)
        self.groups = install.ensure_installed(size, settings.capture)
        set_timing(settings.timing)
        self._node_marker: NodeMarker | None = None

    @property
    def is_connecting(self) -> bool:
        return self.joining is not None

    def shared_memory_marker(self) -> NodeMarker:
        """Creates the marker on first use, so that a job which only uses hooks leaves no trace."""
        self._node_marker = self._node_marker or NodeMarker()
        return self._node_marker

    def finish_timing(self, waits_for_device: bool) -> None:
        """Flushes the device's last events. Call it before the rank reports its exit."""
        waits.end_unwaited()
        timer.finish(waits_for_device)

    def close(self) -> None:
        capture_state.groups = None
        work_tracking.release_stale(older_than_ns=0)
        self.store.release()
        if self._node_marker is not None:
            self._node_marker.release()

    def abandon(self) -> None:
        """Drops the state in a forked child, but keeps the store: its destructor talks to other ranks."""
        capture_state.groups = None
        work_tracking.reset_after_fork()
        waits.reset()
        timer.abandon()
        _inherited.append(self)
        if self._node_marker is not None:
            self._node_marker.abandon()

    def launch_id(self) -> str:
        """Returns a text that all ranks of this launch share, for when their store cannot give them one."""
        place = str(self.store.server or self.store.path)
        if self.store.server and self.store.server[0].startswith(("localhost", "127.", "::1")):
            place += socket.gethostname()
        run_ids = [os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
        return " ".join([place, *run_ids])
