"""Writes the target file through which Prometheus finds a job's own hub (`file_sd_configs`)."""

import fcntl
import ipaddress
import json
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from collexport.hub.process.port_takeover import url_of
from collexport.settings import DEFAULT_LISTEN

# A scheduler ends a hub with SIGKILL, which leaves the file. So a live hub rewrites its file, and every hub
# deletes the old ones. The gap between the two times allows for clock skew and for NFS's caches.
RENEW_SECONDS = 60.0
ABANDONED_SECONDS = 600.0
# The hub waits this long for the disk, when it starts and when it shuts down.
DISK_WAIT_SECONDS = 1.0
_NAME = re.compile(r"collexport-(?P<host>.+)-port\d+-uid\d+\.json")


class TargetFile:
    """Maintains the file on a thread, since the folder is likely on NFS. `problem` is for the job's log.

    The target has no labels, so a leftover file never doubles the series of the next hub on its port.
    """

    def __init__(self, folder: str, listener: socket.socket, listen: str) -> None:
        host, port = listener.getsockname()[:2]
        self._target = url_of(listener).removeprefix("http://")
        self._host = re.sub(r"[^\w.-]", "_", socket.gethostname())
        self._path = Path(folder, f"collexport-{self._host}-port{port}-uid{os.getuid()}.json")
        self._file: TextIO | None = None
        self.problem: str | None = None
        if listen == DEFAULT_LISTEN and ipaddress.ip_address(host).is_loopback:
            self.problem = (
                f"only a Prometheus on this node can reach {self._target}, the target in {self._path}. "
                "For one on another machine, set COLLEXPORT_LISTEN=0.0.0.0:10074."
            )
        self._ending = threading.Event()
        self._written = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()
        self._written.wait(DISK_WAIT_SECONDS)

    def remove(self) -> None:
        self._ending.set()
        self._thread.join(DISK_WAIT_SECONDS)

    def _keep(self) -> None:
        while not self._ending.is_set():
            try:
                self._write()
            except OSError as error:
                self.problem = (
                    f"no target file can be written in {self._path.parent} ({error.strerror}), so Prometheus "
                    "will not find this job. Set COLLEXPORT_FILE_SD_DIR to a folder that you may write to."
                )
            self._written.set()
            with suppress(OSError):
                for path in list(self._path.parent.iterdir()):
                    self._delete_if_abandoned(path)
            self._ending.wait(RENEW_SECONDS)
        with suppress(OSError):
            self._path.unlink()

    def _write(self) -> None:
        """Prometheus runs as another user, so the modes are set whatever the umask."""
        for folder in reversed(self._path.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                folder.chmod(folder.stat().st_mode | 0o755)
        unfinished = self._path.with_name(f".{self._path.stem}.new")  # `*.json` must not match it.
        unfinished.unlink(missing_ok=True)
        file: TextIO = unfinished.open("x")
        try:
            os.fchmod(file.fileno(), 0o644)
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            print(json.dumps([{"targets": [self._target]}]), file=file, flush=True)
            unfinished.replace(self._path)
            file, self._file = self._file or file, file
        finally:
            unfinished.unlink(missing_ok=True)
            if file is not self._file:
                file.close()

    def _delete_if_abandoned(self, path: Path) -> None:
        name = _NAME.fullmatch(path.name)
        with suppress(OSError):  # Its hub holds the lock, or it belongs to another user.
            if name is None or path == self._path or not path.is_file():
                return
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()
            elif name["host"] == self._host:  # Other nodes' locks may not be visible here.
                with path.open() as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
