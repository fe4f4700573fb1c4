"""The real server on loopback, with simulated ranks and a clock that only the test moves."""

import itertools
import queue
import socket
import threading
from concurrent.futures import Future
from dataclasses import replace
from unittest.mock import patch

from collexport.hub.api import app
from collexport.hub.jobs.job import batch_interval_ns
from collexport.hub.jobs.registry import Jobs
from collexport.hub.process import server
from collexport.protocol.events import SECOND_NS, CallMetadata, Stack
from collexport.protocol.wire import Request, clock_id
from tests.harness import PATIENCE_SECONDS, free_port
from tests.simulation.faults import nothing
from tests.simulation.probes import batches, job_info
from tests.simulation.ranks import BOOT_NS, play, steps
from tests.simulation.served import Served

NASTY = "</script><script>window.hacked=1</script><img src=x>\"'\n\x1b[2J[bold red]&amp;"
NASTY_AS_TEXT = NASTY.replace("\n", "\\n").replace("\x1b", "\\x1b")


def training(fault=nothing, seconds=40, step_seconds=0.1):
    @steps(seconds)
    def program(rank, step):
        rank.work(step_seconds)
        fault(rank, step)
        yield from rank.collective()

    return program


def hangs(culprit=2, at_seconds=15):
    return lambda rank, step: rank.rank == culprit and rank.seconds > at_seconds and rank.work(10_000)


def with_stacks(culprit=2, function="upload", thread="MainThread"):
    """For `alter`: what ranks send once they are asked where they are."""

    def alter(batch):
        last = f"train.py:60 in {function}" if batch.source.rank == culprit else "train.py:45 in step"
        frames = ["train.py:120 in <module>", "train.py:101 in main", last]
        stack = Stack(thread, frames, last, None, in_torch_wait=False)
        return replace(batch, stack=stack, descriptions=[CallMetadata(0, "ALLREDUCE", thread=thread)])

    return alter


def with_nasty_names(batch):
    """For `alter`."""
    return replace(
        with_stacks(function=NASTY, thread=NASTY)(batch),
        source=replace(batch.source, node=NASTY, host=NASTY),
        groups=[group._replace(label=NASTY) for group in batch.groups],
        pauses=[pause._replace(where=NASTY) for pause in batch.pauses],
    )


class _Jobs(Jobs):
    now_ns = BOOT_NS

    def tick(self, now_ns):
        super().tick(self.now_ns)


class SimulatedHub:
    def __init__(self, read_token=None, archive=None, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.jobs = _Jobs(shared=True, archive=archive and replace(archive, url=self.url))
        self._feeds, self._tasks, self._is_over = [], queue.SimpleQueue(), False
        self._launches = itertools.count()
        listener = socket.create_server(("127.0.0.1", self.port))
        apps = {listener: app.application(app.for_readers(self.jobs, read_token))}
        self._thread = threading.Thread(target=server.run, args=(self.jobs, apps, self._work), daemon=True)
        self._thread.start()

    def add(self, program, name="sim", size=4, alter=lambda batch: batch, launch=None, label=None):
        """The job begins with the clock. `alter` may change a batch, or lose it.

        `label` is the one that its ranks bring along from an earlier hub.
        """
        info = job_info(size, name=name, launch=launch or str(next(self._launches)))
        batch_ns = batch_interval_ns(size)
        until_ns = BOOT_NS + 10_000 * SECOND_NS
        streams = [batches(rank, info, until_ns, batch_ns=batch_ns) for rank in play(program, size)]
        self._feeds.append([BOOT_NS + batch_ns, batch_ns, zip(*streams, strict=True), alter, label])

    def run(self, seconds):
        self.do(lambda: self._run_until(self.jobs.now_ns + seconds * SECOND_NS))

    def run_with_agents(self, program, size):
        """Runs a whole job that is too large to do without sums."""

        def tick(now_ns):
            self.jobs.now_ns = now_ns
            Jobs.tick(self.jobs, now_ns)

        def run():
            with patch.object(self.jobs, "tick", tick):
                Served(program, size, jobs=self.jobs)

        self.begin(run).result()

    def lose_all_ranks(self):
        self._feeds.clear()

    def do(self, task):
        """On the thread of the analysis, which renews no report meanwhile."""
        self.begin(task).result(PATIENCE_SECONDS)

    def begin(self, task):
        self._tasks.put((task, future := Future()))
        return future

    def stop(self):
        self._is_over = True
        self._thread.join(PATIENCE_SECONDS)

    def _work(self):
        while not self._tasks.empty():
            task, future = self._tasks.get()
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
        return self._is_over

    def _run_until(self, until_ns):
        while self.jobs.now_ns < until_ns:
            self.jobs.now_ns = min([until_ns, *(feed[0] for feed in self._feeds)])
            for feed in self._feeds:
                due_ns, batch_ns, rounds, alter, label = feed
                if due_ns == self.jobs.now_ns:
                    feed[0] += batch_ns
                    for batch in filter(None, map(alter, next(rounds))):
                        batch = replace(batch, source=replace(batch.source, clock=_CLOCK))
                        self.jobs.receive(Request(batch, due_ns, None, ""), due_ns, label=label)
            self.jobs.tick(None)


_CLOCK = clock_id()
