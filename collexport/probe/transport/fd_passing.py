"""Gives a hub on the same node this rank's memory, and the means to learn how its process ends."""

import os
import socket
from contextlib import ExitStack, suppress

from collexport.probe.transport.discovery import Address
from collexport.protocol.wire import hand_over_name, peer_uid


def hand_over(address: Address, ring_fd: int) -> bool:
    """Descriptors on their way outlive their sender, so this works while the hub is still loading."""
    with suppress(AttributeError, OSError), ExitStack() as stack:
        line = stack.enter_context(socket.socket(socket.AF_UNIX))
        line.setblocking(False)
        line.connect(hand_over_name(address.url))
        if ring_fd >= 0 and peer_uid(line) == os.getuid():
            fds = [ring_fd]
            with suppress(AttributeError, OSError):
                fds.append(os.pidfd_open(os.getpid()))
                stack.callback(os.close, fds[-1])
            socket.send_fds(line, [address.token.encode()], fds)
            return True
    return False
