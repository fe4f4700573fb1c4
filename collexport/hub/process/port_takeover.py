"""Gets the port that readers use, from a hub that only lingers there if need be."""

import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from collexport.protocol.wire import peer_uid
from collexport.settings import join_address, split_address

# The old hub may have to finish loading, and then to flush its spans.
HAND_OVER_SECONDS = 8.0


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

    Returns the socket, what was wrong if anything, and the last words of a hub that has made way.
    """
    host, port = split_address(address)
    with suppress(OSError):
        return listen(address), None, b""
    words = _ask_to_leave(port)
    try:
        return listen(address), None, words
    except OSError as error:
        reason = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error})"
        problem = f"{address} {reason}"
    with suppress(OSError):
        return listen(join_address(host, 0)), problem, words
    return listen("127.0.0.1:0"), problem, words


class PortTakeover:
    """Where the same user's next hub knocks. Its name is abstract, so no file can be left behind."""

    def __init__(self, port: int) -> None:
        self._socket: socket.socket | None = None
        self._visitors: list[socket.socket] = []
        if sys.platform == "linux":
            with suppress(OSError):
                door = socket.socket(socket.AF_UNIX)
                door.bind(_door_name(port))
                door.listen()
                door.setblocking(False)
                self._socket = door

    def answer(self, last_words: Callable[[], bytes] | None) -> bool:
        """Whether to leave now, which a hub with no last words may not.

        A visitor waits until its connection closes: at once, or when we exit.
        """
        if self._socket is None:
            return False
        try:
            visitor, _ = self._socket.accept()
        except OSError:
            return False
        if last_words is None or peer_uid(visitor) != os.getuid():
            visitor.close()
            return False
        with suppress(OSError):
            visitor.send(last_words(), socket.MSG_DONTWAIT)
        self._visitors.append(visitor)
        self._socket.close()
        self._socket = None
        return True


def _ask_to_leave(port: int) -> bytes:
    words = b""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as door:
        door.settimeout(HAND_OVER_SECONDS)
        door.connect(_door_name(port))
        while peer_uid(door) == os.getuid() and (chunk := door.recv(2**16)):
            words += chunk
    return words


def _door_name(port: int) -> str:
    return f"\0collexport/{os.getuid()}/{port}"
