"""Runs a job's own hub. Rank 0 starts this module, and writes a HubConfig to its standard input."""

import gc
import json
import logging
import os
import signal
import socket
from contextlib import suppress

from collexport.hub.process import port_takeover
from collexport.hub.process.file_sd import TargetFile
from collexport.protocol.events import STOP_SIGNALS
from collexport.protocol.wire import HubConfig
from collexport.settings import split_address

# Slurm's `--signal` sends these ahead of the time limit, and the job goes on.
ADVANCE_WARNING_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}


def main() -> None:
    if os.fork():  # This leaves the job without a child process that it did not start itself.
        os._exit(0)
    signals: list[int] = []
    for number in STOP_SIGNALS:  # A scheduler signals the hub with the job, whose end must still be reported.
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Only a crash may write to the standard error, since rank 0 reads it only then.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)

    control = socket.socket(fileno=0)
    with control.makefile("rb", buffering=0) as file:
        config = HubConfig(**json.loads(file.readline()))
    if config.cores:
        with suppress(OSError):  # A cgroup may allow none of them.
            os.sched_setaffinity(0, config.cores)
    readers, problem, inherited_state = port_takeover.claim(config.listen)
    takeover = port_takeover.PortTakeover(readers.getsockname()[1])
    where = f"the report is at {port_takeover.url_of(readers)}/status"
    is_unexpected_port = problem is not None or split_address(config.listen)[1] == 0
    level = logging.WARNING if is_unexpected_port else logging.INFO
    first_message = (f"{problem}, so {where}" if problem else where, level)

    target = TargetFile(config.file_sd_dir, readers, config.listen) if config.file_sd_dir else None

    # These imports take a second, during which the sockets above already queue connections.
    gc.disable()  # This saves a fifth of that second.
    from collexport.hub.api import app
    from collexport.hub.jobs.cpu_meter import CpuMeter
    from collexport.hub.jobs.registry import Jobs
    from collexport.hub.jobs.restarts import failures_from_state, previous_from_state
    from collexport.hub.process import server
    from collexport.hub.process.own_agent import run_agent
    from collexport.hub.process.shutdown import ShutdownPolicy
    from collexport.recording.recorder import archive_at

    gc.freeze()
    gc.enable()
    archive = archive_at(config.recording_dir, config.recording_megabytes, port_takeover.url_of(readers))
    public_url = None if problem else config.public_url  # It would lead to whoever has the port.
    jobs = Jobs(
        shared=False,
        archive=archive,
        first_message=first_message,
        webhook=config.webhook,
        public_url=public_url,
        cpu_meter=CpuMeter(config.cpu_budget),
    )
    jobs.inherited_failures = failures_from_state(inherited_state)
    jobs.previous_attempt = lambda info: previous_from_state(inherited_state, info, config.torchrun_pid)
    ingest = socket.socket(fileno=config.ingest_fd)
    ingest.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    is_on_loopback = port_takeover.is_on_loopback(readers)
    routes = app.for_readers(
        jobs, config.read_token, is_on_loopback, owner_uid=os.geteuid(), has_target_file=target is not None
    )
    apps = {readers: app.application(routes), ingest: app.application(app.for_ranks(jobs, config.token))}

    def also_listen(address: str) -> None:
        with suppress(OSError):  # The ranks on that network will warn that they cannot reach the hub.
            apps[port_takeover.listen(address)] = apps[ingest]

    policy = ShutdownPolicy(config, control, jobs, takeover, also_listen)

    def is_over() -> bool:
        for job in jobs.all:
            if target and target.problem:
                job.log.add_once(target.problem)
        # The hub of rank 0's next `enable()` could not ask a hub on an unexpected port to shut down.
        may_be_replaced = is_unexpected_port and policy.is_owner_disabled
        return policy.is_over(must_end=may_be_replaced or bool({*signals} - ADVANCE_WARNING_SIGNALS))

    try:
        server.run(jobs, apps, is_over, lambda: run_agent(socket.socket(fileno=config.agent_fd), jobs))
    finally:
        if target:
            target.remove()
    os._exit(0)  # An exporter may still be waiting for a dead endpoint.


if __name__ == "__main__":
    main()
