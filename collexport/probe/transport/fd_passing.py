"""Sends descriptors of this rank's ring and of its process to a hub on the same node."""

import os
import socket
from contextlib import ExitStack, suppress

from collexport.probe.transport.discovery import Address
from collexport.protocol.wire import local_socket_name, peer_uid


def send_ring(address: Address, ring_fd: int) -> bool:
    """Descriptors in transit outlive their sender, so this works while the hub is still loading."""
    with suppress(AttributeError, OSError), ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(local_socket_name(address.url))
        if ring_fd >= 0 and peer_uid(connection) == os.getuid():
            fds = [ring_fd]
            with suppress(AttributeError, OSError):
                fds.append(os.pidfd_open(os.getpid()))
                stack.callback(os.close, fds[-1])
            socket.send_fds(connection, [address.token.encode()], fds)
            return True
    return False
