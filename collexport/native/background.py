"""Has the native kernel compiled while the job runs, by one process on each node. See `idle_build`."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from collexport.native import builds, compiler

# The first look waits this long too, so that the job and its hub have started.
POLL_SECONDS = 2.0
MAX_MESSAGE_BYTES = 4096


class BackgroundBuild:
    def __init__(self, spare_cores: Callable[[], list[int]]) -> None:
        self.problem: str | None = None  # why there will be no build, with the remedy
        self._spare_cores = spare_cores
        self._library: Path | None = None
        self._due: float | None = None
        self._has_tried = False
        self._builder: socket.socket | None = None  # its standard input and error; it ends when this closes

    @property
    def is_running(self) -> bool:
        return self._builder is not None

    def poll(self) -> Path | None:
        """Returns the library once it is there. Until then, it starts the build if nobody else has."""
        self._due = self._due or time.monotonic() + POLL_SECONDS
        if time.monotonic() < self._due:
            return None
        self._due = None
        self._library = self._library or builds.cache_folder() / builds.file_name()
        if os.path.exists(self._library):  # also after a failure, since somebody may run `collexport build`
            self.abandon()
            return self._library
        if self._builder is not None:
            self._check_builder(self._builder)
        elif not self._has_tried:
            try:
                compiler.find_compiler()
                builds.check_no_recent_failure(self._library)
                self._start(self._library)
            except (compiler.BuildError, OSError) as error:
                self.problem, self._has_tried = str(error), True
        return None

    def abandon(self) -> None:
        """Lets go of the builder, as a forked child must."""
        builder, self._builder = self._builder, None
        if builder is not None:
            builder.close()

    def _start(self, library: Path) -> None:
        # The builder holds this name, which only one socket on the node can have, for as long as it lives.
        with socket.socket(socket.AF_UNIX) as lock:
            try:
                lock.bind(f"\0collexport/{os.getuid()}/{builds.lock_name(library)}")
            except OSError:
                return
            self._has_tried = True
            self._builder, theirs = socket.socketpair()
            cores = [*os.sched_getaffinity(0), *self._spare_cores()]
            with theirs:
                subprocess.run(
                    [sys.executable, "-m", "collexport.native.idle_build", *map(str, cores)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=theirs.fileno(),
                    pass_fds=[lock.fileno()],
                    cwd="/",
                    env=compiler.environment(),
                )

    def _check_builder(self, builder: socket.socket) -> None:
        with suppress(BlockingIOError):
            message = builder.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT).decode(errors="replace").strip()
            self.problem = message.rpartition("\n")[2] or "its build was stopped. Run `collexport build`."
            self.abandon()
