"""Monitoring from one `init_process_group` to its `destroy_process_group`."""

import os
import secrets
import socket

import torch.distributed as dist

from collexport.events import Farewell, JobInfo, Source
from collexport.probe import capture, ends, torch_internals
from collexport.probe.batches import Batcher
from collexport.probe.discovery import choose_hub
from collexport.probe.gc_timeline import GcTimeline
from collexport.probe.groups import Groups
from collexport.probe.ring import Ring
from collexport.probe.sender import Sender
from collexport.probe.store_lookup import StoreLookup
from collexport.settings import Settings
from collexport.wire import clock_id

torch_internals.untraced(GcTimeline.on_gc)
_inherited: list["World"] = []


class World:
    """What lasts as long as the default group, through any `disable()` and `enable()`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        # Never from RANK: several launchers leave that unset or wrong.
        self.rank = group.rank()
        self.size = group.size()
        self.member = secrets.token_hex(8)
        self.store = StoreLookup(torch_internals.store_of(group))
        self.groups = capture.tap.groups = Groups(self.size)
        capture.install()

    def close(self) -> None:
        capture.tap.groups = None
        ends.release_works()
        self.store.release()

    def abandon(self) -> None:
        """In a forked child. A store's destructor talks to the other ranks, so it must not run here."""
        capture.tap.groups = None
        ends.forget()
        _inherited.append(self)

    def launch(self) -> str:
        """What all ranks of this launch have in common, found without asking them."""
        place = str(self.store.server or self.store.path)
        if self.store.server and self.store.server[0].startswith(("localhost", "127.", "::1")):
            place += socket.gethostname()
        return " ".join(
            [place, *(os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"))]
        )


class Session:
    """Recording and sending, from `enable()` or the group's creation to `disable()` or its end."""

    def __init__(self, settings: Settings, world: World) -> None:
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        job = JobInfo(
            name=settings.job,
            launch=world.launch(),
            attempt=int(restarts) if restarts.isdecimal() else 0,
            world_size=world.size,
            window_seconds=settings.window_seconds,
            min_lost_fraction=settings.min_lost_fraction,
        )
        source = Source(
            rank=world.rank,
            member=world.member,
            node=settings.node,
            host=socket.gethostname(),
            pid=os.getpid(),
            clock=clock_id(),
            capture="python",
        )
        self.settings = settings
        self._ring = Ring(settings.queue_size)
        self._timeline = GcTimeline()
        self._start_recording()
        self.sender = Sender(
            Batcher(job, source, self._ring, world.groups, self._timeline),
            choose_hub(settings, world.store, world.rank, world.size),
        )

    def pause(self) -> None:
        self._stop_recording()
        self.sender.pause()

    def resume(self) -> bool:
        """False if the sender has ended meanwhile."""
        if resumed := self.sender.resume():
            self._start_recording()
        return resumed

    def leave(self, farewell: Farewell) -> None:
        self._stop_recording()
        self.sender.leave(farewell)

    def abandon(self) -> None:
        """In a forked child, which must neither write to the parent's ring nor keep its sockets."""
        self._stop_recording()
        self.sender.abandon()

    def _start_recording(self) -> None:
        self._timeline.install()
        capture.tap.ring = self._ring

    def _stop_recording(self) -> None:
        capture.tap.ring = None
        self._timeline.remove()
        ends.release_works()
