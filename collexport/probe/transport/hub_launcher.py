"""Rank 0 starts the job's own hub."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from collexport.network.launcher import agent_pid
from collexport.protocol.events import Outcome
from collexport.protocol.wire import ALSO_LISTEN, HubConfig, hand_over_name
from collexport.settings import Settings, join_address

# A hub that has crashed closes its port at once, and its line only when Python has shut down.
DYING_SECONDS = 1.0


class HubProcess:
    """The ingest socket is bound here, so ranks can connect while the hub is still loading."""

    def __init__(self, settings: Settings, host: str) -> None:
        self.token = secrets.token_urlsafe(24)
        # The hub's standard input and error: our order and farewell go in, a crash comes out.
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        self._said = b""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with theirs, ExitStack() as stack:
            ingest = stack.enter_context(
                socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            )
            self._port = ingest.getsockname()[1]
            self.url = f"http://{join_address(host, self._port)}"
            local = None
            with suppress(OSError):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(hand_over_name(self.url))
                listener.listen(socket.SOMAXCONN)
                local = listener.fileno()
            order = HubConfig(
                self.token,
                ingest.fileno(),
                local,
                settings.listen,
                settings.linger_seconds,
                os.getpid(),
                settings.recording_dir,
                settings.recording_megabytes,
                settings.read_token,
                settings.webhook,
                settings.file_sd_dir,
                agent_pid(),
            )
            self._tell(json.dumps(vars(order)))
            self._launcher = subprocess.Popen(
                [sys.executable, "-m", "collexport.hub"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=theirs.fileno(),
                pass_fds=[fd for fd in (ingest.fileno(), local) if fd is not None],
                start_new_session=True,  # or the launcher would kill it with the ranks
                env=_environment(),
            )

    def also_listen(self, host: str) -> str:
        """Returns the URL there."""
        self._tell(ALSO_LISTEN + (address := join_address(host, self._port)))
        return f"http://{address}"

    def reap_launcher(self) -> None:
        """The first process only forks the hub and ends, so that the job has no child to wait for."""
        self._launcher.poll()

    def last_words(self) -> str | None:
        """None while the hub lives; then the last line that it wrote, if any."""
        try:
            while chunk := self._line.recv(65536):
                self._said = (self._said + chunk)[-65536:]
                self._line.settimeout(DYING_SECONDS)
        except (BlockingIOError, TimeoutError):
            return None
        except OSError:
            pass
        finally:
            self._line.setblocking(False)
        return self._said.decode(errors="replace").strip().rpartition("\n")[2]

    def say_farewell(self, farewell: Outcome) -> None:
        """Reaches even a hub that is still loading, which the last batch may not."""
        self._tell(farewell)

    def close(self) -> None:
        self._line.close()

    def _tell(self, line: str) -> None:
        with suppress(OSError):
            self._line.send(f"{line}\n".encode(), getattr(socket, "MSG_NOSIGNAL", 0))


def _environment() -> dict[str, str]:
    """The hub imports from where this process does, but for the job's own folder.

    A `random.py` or a `fastapi/` that lies there is not meant for the hub.
    """
    own_folders = {"", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else ""))}
    package_parent = str(Path(os.path.abspath(__file__)).parents[3])
    path = [str(folder) for folder in sys.path if folder not in own_folders] + [package_parent]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}
