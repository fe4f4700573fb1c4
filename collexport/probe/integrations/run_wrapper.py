"""Sends the address of this rank's hub to the `collexport run` that started this process, if any."""

import json
import os
import stat
from contextlib import suppress

from collexport.probe.transport.discovery import Address
from collexport.protocol.events import RankIdentity
from collexport.protocol.wire import RUN_VARIABLE, HubAddress


def send_hub_address(source: RankIdentity, address: Address) -> None:
    with suppress(KeyError, OSError):  # there is none, or it is on another node
        # Open for reading too, so that writing can neither block nor raise SIGPIPE.
        pipe = os.open(os.environ[RUN_VARIABLE], os.O_RDWR | os.O_NONBLOCK)
        try:
            about = os.fstat(pipe)
            if stat.S_ISFIFO(about.st_mode) and about.st_uid == os.getuid():  # the token is for our own
                message = HubAddress(source.rank, source.member, address.url, address.token)
                os.write(pipe, f"{json.dumps(message)}\n".encode())
        finally:
            os.close(pipe)
