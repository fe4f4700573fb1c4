"""Opens the port for readers, and takes it over from the hub of an ended job that still lingers there."""

import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from collexport.protocol.local import peer_uid
from collexport.settings import join_address, split_address

# The old hub may have to finish loading, and then to flush its spans.
TAKEOVER_SECONDS = 8.0


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{join_address(socket.gethostname() if host in ('0.0.0.0', '::') else host, port)}"


def is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def claim(address: str) -> tuple[socket.socket, str | None, bytes]:
    """Listen on `address`, or else on a free port.

    Returns the socket, the problem with `address` if any, and the state inherited from the previous hub.
    """
    host, port = split_address(address)
    with suppress(OSError):
        return listen(address), None, b""
    state = _request_port(port)
    try:
        return listen(address), None, state
    except OSError as error:
        reason = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error})"
        problem = f"{address} {reason}"
    with suppress(OSError):
        return listen(join_address(host, 0)), problem, state
    return listen("127.0.0.1:0"), problem, state


class PortTakeover:
    """Listens for the same user's next hub, on an abstract Unix socket so that no file is left behind."""

    def __init__(self, port: int) -> None:
        self._socket: socket.socket | None = None
        self._successors: list[socket.socket] = []
        if sys.platform == "linux":
            with suppress(OSError):
                takeover = socket.socket(socket.AF_UNIX)
                takeover.bind(_socket_name(port))
                takeover.listen()
                takeover.setblocking(False)
                self._socket = takeover

    def accept_successor(self, inherited_state: Callable[[], bytes] | None) -> bool:
        """Return whether a new hub has asked for the port. With `inherited_state=None` it is refused.

        The new hub waits until its connection closes: at once if it is refused, or else when this one exits.
        """
        if self._socket is None:
            return False
        try:
            successor, _ = self._socket.accept()
        except OSError:
            return False
        if inherited_state is None or peer_uid(successor) != os.getuid():
            successor.close()
            return False
        with suppress(OSError):
            successor.send(inherited_state(), socket.MSG_DONTWAIT)
        self._successors.append(successor)
        self._socket.close()
        self._socket = None
        return True


def _request_port(port: int) -> bytes:
    state = b""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as takeover:
        takeover.settimeout(TAKEOVER_SECONDS)
        takeover.connect(_socket_name(port))
        while peer_uid(takeover) == os.getuid() and (chunk := takeover.recv(2**16)):
            state += chunk
    return state


def _socket_name(port: int) -> str:
    return f"\0collexport/{os.getuid()}/{port}"
