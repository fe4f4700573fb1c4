"""Tells the hub the exit code of this process, which Python reveals to no code of ours.

The C library passes the code to a function that is registered with `on_exit`. `fputc` has just that
signature, so it appends the code to a buffered request, and `exit` flushes that as its last act.
"""

import ctypes
import os
import signal
import socket
import sys
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from collexport.probe.transport.discovery import Address
from collexport.protocol.endings import EXIT_PATH
from collexport.protocol.events import RankIdentity

CONNECT_SECONDS = 0.3
# The C library cannot encrypt, so for https the request goes through a process that lives for a moment.
_TLS_RELAY = """
import socket, ssl, sys
request, host, port = sys.stdin.buffer.read(), *sys.argv[1:]
connection = socket.create_connection((host, int(port)), 5)
with ssl.create_default_context().wrap_socket(connection, server_hostname=host) as tls:
    tls.sendall(request), tls.recv(1)
"""


def send_at_exit(address: Address, peer: tuple[str, int], source: RankIdentity) -> None:
    """Call this when the job's own code has ended. `peer` spares a name lookup, which has no time limit."""
    if signal.getsignal(signal.SIGPIPE) != signal.SIG_IGN:  # A hub that has gone would change the exit code.
        return
    url, query = urlsplit(address.url), urlencode({"rank": source.rank, "member": source.member})
    head = f"POST {url.path}{EXIT_PATH}?{query} HTTP/1.1\r\nHost: {url.netloc}\r\n"
    head += f"Authorization: Bearer {address.token}\r\nContent-Length: 1\r\n\r\n"
    with suppress(AttributeError, OSError):  # Only glibc has `on_exit`.
        libc = ctypes.CDLL(None)
        on_exit, libc.fdopen.restype = libc.on_exit, ctypes.c_void_p
        if url.scheme == "https":
            fd = _start_relay(url.hostname or "", peer[1])
        else:
            fd = socket.create_connection(peer, CONNECT_SECONDS).detach()
        if stream := ctypes.c_void_p(libc.fdopen(fd, b"w")):
            libc.fputs(head.encode(), stream)
            on_exit(libc.fputc, stream)


def _start_relay(host: str, port: int) -> int:
    theirs, ours = os.pipe()
    silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    command = [sys.executable, "-I", "-S", "-c", _TLS_RELAY, host, str(port)]
    actions = [(os.POSIX_SPAWN_DUP2, theirs, 0), *silenced]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=actions, setsid=True)
    os.close(theirs)
    return ours
