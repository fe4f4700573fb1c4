"""A job's own hub. Rank 0 starts this, and gives it a HubOrder on its standard input."""

import gc
import json
import logging
import os
import signal
import socket
import sys
from contextlib import suppress

from collexport.hub.process import port_takeover
from collexport.hub.process.file_sd import TargetFile
from collexport.protocol.events import STOP_SIGNALS
from collexport.protocol.wire import HubConfig
from collexport.settings import split_address

# Slurm's `--signal` sends these ahead of the time limit, and the job goes on.
NOTICES = {signal.SIGUSR1, signal.SIGUSR2}


def main() -> None:
    if os.fork():  # so that the job has no child that it did not make
        os._exit(0)
    signals: list[int] = []
    for number in STOP_SIGNALS:  # a scheduler signals us with the job, whose end we still have to tell
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _leave_the_owners_cores()
    # Only a crash may write to the standard error, since rank 0 reads it only then.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)

    line = socket.socket(fileno=0)
    with line.makefile("rb", buffering=0) as file:
        order = HubConfig(**json.loads(file.readline()))
    readers, problem, last_words = port_takeover.claim(order.listen)
    door = port_takeover.PortTakeover(readers.getsockname()[1])
    where = f"the report is at {port_takeover.url_of(readers)}/status"
    surprising = problem is not None or split_address(order.listen)[1] == 0
    greeting = (
        f"{problem}, so {where}" if problem else where,
        logging.WARNING if surprising else logging.INFO,
    )

    target = TargetFile(order.file_sd_dir, readers, order.listen) if order.file_sd_dir else None

    # These take a second to load, during which the sockets above already queue connections.
    gc.disable()  # which spares a fifth of that
    from collexport.hub.api import app
    from collexport.hub.jobs.reception import open_reception
    from collexport.hub.jobs.registry import Jobs
    from collexport.hub.jobs.restarts import inherit
    from collexport.hub.process import server
    from collexport.hub.process.shutdown import Lifetime
    from collexport.recording.recorder import archive_at

    gc.freeze()
    gc.enable()
    archive = archive_at(order.recording_dir, order.recording_megabytes, port_takeover.url_of(readers))
    jobs = Jobs(shared=False, archive=archive, greeting=greeting, webhook=order.webhook)
    jobs.earlier = lambda info: inherit(last_words, info, order.agent_pid)
    ingest = socket.socket(fileno=order.ingest_fd)
    ingest.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    apps = {
        readers: app.application(
            app.for_readers(jobs, order.read_token, port_takeover.is_on_loopback(readers))
        ),
        ingest: app.application(app.for_ranks(jobs, order.token)),
    }

    def on_start() -> None:
        if order.hand_over_fd is not None:
            open_reception(socket.socket(fileno=order.hand_over_fd), order.token, jobs)

    def also_listen(address: str) -> None:
        with suppress(OSError):  # the ranks there will say that they cannot reach us
            apps[port_takeover.listen(address)] = apps[ingest]

    lifetime = Lifetime(order, line, jobs, door, also_listen)

    def is_over() -> bool:
        for job in jobs.all:
            if target and target.problem:
                job.log.say_once(target.problem)
        # On another port, the hub of the owner's next `enable()` could not ask us to let go of the ranks.
        may_be_replaced = surprising and lifetime.is_owner_disabled
        return lifetime.is_over(is_told_to_end=may_be_replaced or bool({*signals} - NOTICES))

    try:
        server.run(jobs, apps, is_over, on_start)
    finally:
        if target:
            target.remove()
    os._exit(0)  # an exporter may still be waiting for a dead endpoint


def _leave_the_owners_cores() -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # there is no other core that we may use
            os.sched_setaffinity(0, set(range(os.cpu_count() or 1)) - os.sched_getaffinity(0))


if __name__ == "__main__":
    main()
