"""Holds this process's settings, its default group and its session, and begins and ends the session."""

import time
from typing import TYPE_CHECKING

from collexport.probe.capture import callbacks
from collexport.probe.integrations import child_processes
from collexport.probe.log import contained, warn
from collexport.probe.transport.exit_notices import exit_notices
from collexport.protocol.events import ExitInfo
from collexport.settings import Settings, load

if TYPE_CHECKING:
    from collexport.probe.default_group import World
    from collexport.probe.session import Session
    from collexport.probe.transport.sender import Sender


class Monitor:
    def __init__(self) -> None:
        self.settings: Settings | None = None
        self.under_run = False
        self.is_watching = False  # for a default group, for forks and for the exit
        self.is_script_in_control = False  # once it has called `enable()` or `disable()`
        self.senders: list[Sender] = []  # the latest, and any earlier one that is still reporting its exit
        self.world: World | None = None
        self.session: Session | None = None

    @property
    def is_enabled_by_run(self) -> bool:
        return self.under_run and not self.is_script_in_control

    @property
    def is_connecting(self) -> bool:
        return self.world is not None and self.world.is_connecting

    def enable(self, settings: Settings) -> None:
        was_enabled_by_run, self.is_script_in_control = self.is_enabled_by_run, True
        if was_enabled_by_run and settings == self.settings:
            return
        if self.session is not None and not (self.session.settings == settings and self.session.resume()):
            self.end_session(ExitInfo("disabled", time.monotonic_ns()))
        self.settings = settings
        child_processes.enable_in_children(self._for_workers)
        self.begin_session()

    def _for_workers(self) -> Settings | None:
        """Returns None in a rank, since its own children, such as a checkpoint writer, are not ranks."""
        return self.settings if self.world is None else None

    def disable(self) -> None:
        self.settings, self.is_script_in_control = None, True
        self.stop_reporting()
        if self.session is not None:
            self.session.pause()

    def load_settings(self) -> Settings | None:
        """Under `collexport run`, only ranks load them, and by then `python -m` has named the script."""
        if self.is_enabled_by_run and self.settings is None and not (loaded := load({}, warn)).disabled:
            self.settings = loaded
        return self.settings

    def note_connected(self) -> None:
        if self.world is not None:
            self.world.joining = None
        if self.session is not None:
            self.session.note_connected()

    def begin_session(self) -> None:
        if self.settings is not None and self.world is not None and self.session is None:
            from collexport.probe.session import Session

            self.session = Session(self.settings, self.world)
            self.senders = [sender for sender in self.senders if not sender.join(0)] + [self.session.sender]

    def end_session(self, exit_info: ExitInfo) -> None:
        session, self.session = self.session, None
        if session is not None:
            session.leave(exit_info)

    def end_world(self, exit_info: ExitInfo) -> None:
        if self.world is not None:
            self.world.finish_timing(waits_for_device=exit_info.outcome == "finished")
        self.end_session(exit_info)
        world, self.world = self.world, None
        if world is not None:
            world.close()

    def stop_reporting(self, failure: ExitInfo | None = None) -> None:
        """Ends the reports that go on after `destroy_process_group`."""
        for sender in self.senders:
            sender.stop_reporting(failure)

    def after_fork(self) -> None:
        with contained("a forked process"):
            if self.session is not None:
                self.session.abandon()
            for sender in self.senders:
                sender.abandon()
            if self.world is not None:
                self.world.abandon()
            exit_notices.after_fork()
            self.world = self.session = None
            self.senders = []
            for thread in callbacks.threads:
                thread.reset()
