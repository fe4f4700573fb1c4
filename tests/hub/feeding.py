"""Feeds simulated jobs to a hub, through the wire format, on a simulated clock."""

from dataclasses import replace

from collexport.protocol.decoding import decode_request
from collexport.protocol.events import SECOND_NS, ExitInfo
from collexport.protocol.wire import Observation, Request, encode_request
from tests.simulation.cluster import TICK_NS, Cluster
from tests.simulation.probes import BATCH_NS, batches, job_info
from tests.simulation.ranks import BOOT_NS, play, steps


def with_pauses(seconds=20, until=1e9, culprit=2):
    @steps(seconds)
    def program(rank, step):
        yield from rank.ddp_backward(0.1)
        if rank.rank == culprit and step % 5 == 0 and rank.seconds < until:
            rank.collect(0.25)

    return program


def often(rank):
    """For `sample_seconds`: what a hub asks of four ranks."""
    return 0.1


def leaving(outcome, at_seconds):
    """For `alter`: all ranks say farewell at this time."""
    time_ns = BOOT_NS + at_seconds * SECOND_NS

    def alter(batch):
        if batch.until_ns == time_ns:
            return replace(batch, farewell=ExitInfo(outcome, time_ns))
        return batch if batch.until_ns < time_ns else None

    return alter


def feed(jobs, program, info=None, clocks_ns=(0, 0), alter=lambda batch: batch, until_ns=None, **how):
    """Returns the job, and what each rank was given to log. `alter` may change a batch, or lose it.

    `how` is for `batches`.
    """
    info = info or job_info()
    ranks = play(program, info.world_size)
    until_ns = until_ns or max(rank.now_ns for rank in ranks)
    clock_of = [clocks_ns[rank.rank // 2 % 2] for rank in ranks]
    logs, logged, cluster = [[] for _ in ranks], {}, Cluster(jobs)
    agents = [cluster.agent(rank, offset_ns.__add__) for rank, offset_ns in enumerate(clock_of)]
    streams = [batches(rank, info, until_ns, clock=clock_of[rank.rank].__add__, **how) for rank in ranks]
    for number, each in enumerate(zip(*streams, strict=True), 1):
        cluster.now_ns = now_ns = BOOT_NS + number * BATCH_NS
        for rank, batch in enumerate(each):
            source = replace(batch.source, clock=f"clock {clock_of[rank]}")
            if (batch := alter(replace(batch, source=source, got_sigterm=False))) is not None:
                (reply,) = agents[rank].post([batch], lambda rank: logged.get(rank, ""))
                for logged[rank], _, text in reply.messages:
                    logs[rank].append(text)
        cluster.tick(now_ns + SECOND_NS // 100)
        if jobs.all and jobs.all[-1].summing.is_on:  # Fetching takes ticks of its own.
            cluster.tick(now_ns + SECOND_NS // 100 + TICK_NS)
    return jobs.all[-1], logs


def see_exit(jobs, job, rank, gone_ns, exit_code=None, got_sigterm=False):
    """The rank's agent reports that its process has ended. `gone_ns` is on the hub's clock."""
    own_ns = gone_ns - job.buffer.offset(job.ranks[rank].source, gone_ns)[0]
    seen = Observation(own_ns, exit_code, got_sigterm, False)
    request = Request(job.ranks[rank].latest.without_events(own_ns), own_ns, None, "", observation=seen)
    jobs.receive(decode_request(encode_request(request)), gone_ns, rank)
