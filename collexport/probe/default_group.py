"""What lasts as long as the default group, through any `disable()` and `enable()`."""

import os
import secrets
import socket

from collexport.probe.capture import install, work_tracking
from collexport.probe.capture.state import tap
from collexport.probe.device import graphs, waits
from collexport.probe.device.timer import timer
from collexport.probe.transport.store_lookup import StoreLookup
from collexport.protocol.node_marker import NodeMarker
from collexport.settings import Settings

_inherited: list["World"] = []


def choose_timing(timing: str) -> None:
    timer.wanted = timing
    graphs.watch(timing)


class World:
    def __init__(
        self, rank: int, size: int, store: object, backends: set[str], is_connecting: bool, settings: Settings
    ) -> None:
        self.rank = rank
        self.size = size
        self.backends = backends  # of the groups that hold all ranks
        self.is_connecting = is_connecting
        self.member = secrets.token_hex(8)
        self.store = StoreLookup(store)
        self.groups = install.begin(size, settings.capture)
        choose_timing(settings.timing)
        self._mark: NodeMarker | None = None

    def mark(self) -> NodeMarker:
        """Made only when it is asked for: hooks alone leave no trace."""
        self._mark = self._mark or NodeMarker()
        return self._mark

    def finish_timing(self, is_patient: bool) -> None:
        """Before the farewell, which must come after the device's last events."""
        waits.settle()
        timer.finish(is_patient)

    def close(self) -> None:
        tap.groups = None
        work_tracking.tidy(older_than_ns=0)
        self.store.release()
        if self._mark is not None:
            self._mark.release()

    def abandon(self) -> None:
        """In a forked child. A store's destructor talks to the other ranks, so it must not run here."""
        tap.groups = None
        work_tracking.forget()
        waits.forget()
        timer.abandon()
        _inherited.append(self)
        if self._mark is not None:
            self._mark.abandon()

    def launch(self) -> str:
        """What all ranks of this launch have in common, where their store cannot give them a name."""
        place = str(self.store.server or self.store.path)
        if self.store.server and self.store.server[0].startswith(("localhost", "127.", "::1")):
            place += socket.gethostname()
        return " ".join(
            [place, *(os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"))]
        )
