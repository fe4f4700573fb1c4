"""Starts the job's own hub from rank 0, and keeps a control socket to it."""

import json
import os
import secrets
import socket
from contextlib import ExitStack, suppress

from collexport.network.launcher_env import slurm_step_pid, torchrun_pid
from collexport.probe.transport.launcher import spare_cores, start_hub
from collexport.protocol import local
from collexport.protocol.events import Outcome
from collexport.protocol.wire import ALSO_LISTEN, HubConfig
from collexport.settings import Settings, join_address

# A crashed hub closes its port at once, but its control socket only when Python has shut down.
EXIT_WAIT_SECONDS = 1.0


class HubProcess:
    """Its sockets are bound here, so ranks and agents can connect while the hub is still loading."""

    def __init__(self, settings: Settings, host: str) -> None:
        self.token = secrets.token_urlsafe(24)
        # This is the hub's standard input and error. The config and the outcome go in, and a crash comes out.
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        self._output = b""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with theirs, ExitStack() as stack:
            ingest = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            stack.enter_context(ingest)
            self._port = ingest.getsockname()[1]
            self.url = f"http://{join_address(host, self._port)}"
            name = local.socket_name(self.token, local.node_key(settings.node_name))
            for_ranks = stack.enter_context(local.listen(name))
            config = HubConfig(
                self.token,
                ingest.fileno(),
                for_ranks.fileno(),
                settings.listen,
                settings.linger_seconds,
                os.getpid(),
                settings.recording_dir,
                settings.recording_megabytes,
                settings.read_token,
                settings.webhook,
                settings.file_sd_dir,
                torchrun_pid(),
                settings.public_url,
                spare_cores(),
                settings.cpu_budget,
                slurm_step_pid(),
            )
            self._send_line(json.dumps(vars(config)))
            sockets = [ingest.fileno(), for_ranks.fileno()]
            self._launcher = start_hub(theirs.fileno(), sockets)

    def also_listen(self, host: str) -> str:
        """Ask the hub to accept ranks on `host` too, and return its URL there."""
        self._send_line(ALSO_LISTEN + (address := join_address(host, self._port)))
        return f"http://{address}"

    def reap_launcher(self) -> None:
        """The first process only forks the hub and ends, so that the job has no child to wait for."""
        self._launcher.poll()

    def exit_message(self) -> str | None:
        """Return the last line that the hub wrote before it exited, or None while it runs."""
        try:
            while chunk := self._control.recv(65536):
                self._output = (self._output + chunk)[-65536:]
                self._control.settimeout(EXIT_WAIT_SECONDS)
        except (BlockingIOError, TimeoutError):
            return None
        except OSError:
            pass
        finally:
            self._control.setblocking(False)
        return self._output.decode(errors="replace").strip().rpartition("\n")[2]

    def send_outcome(self, outcome: Outcome) -> None:
        """Unlike the last batch, this reaches even a hub that is still loading."""
        self._send_line(outcome)

    def close(self) -> None:
        self._control.close()

    def _send_line(self, line: str) -> None:
        with suppress(OSError):
            self._control.send(f"{line}\n".encode(), getattr(socket, "MSG_NOSIGNAL", 0))
