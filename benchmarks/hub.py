"""A real hub on one core, fed over HTTP: `python -m benchmarks.hub [--ranks N ...] [--rate EVENTS]`.

The ranks are simulated: nodes of eight make all-reduces among themselves, and all ranks end each step of a
second with one more. After a while one rank begins to collect garbage for 0.3 s in each step.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np

from collexport.hub.jobs.job import batch_interval_ns
from collexport.protocol import wire
from collexport.protocol.events import (
    BLOCKING,
    END,
    NO_BACKWARD,
    NO_PEER,
    SECOND_NS,
    Batch,
    CallMetadata,
    Event,
    Group,
    Operation,
    Pause,
    RankIdentity,
)
from collexport.protocol.time_sampling import TimeSlices
from tests.harness import clean_environment, free_port, get, get_json, wait_for
from tests.simulation.probes import job_info

NODE = 8
PAUSE_NS = 3 * SECOND_NS // 10
TRANSFER_SHARE = 0.2
# Batches that come late are larger and make the next ones later still, until memory runs out.
MAX_BATCH_CALLS = 50_000
DESCRIPTION = CallMetadata(0, "ALLREDUCE", ["float32"], [[1024]], "cpu", "SUM", None, None, "MainThread")


class Simulation:
    """Any rank's events follow from the step's number, so nothing is kept."""

    def __init__(self, size, rate, sound_steps):
        self.job, self.culprit = job_info(size), size // 3
        self.calls = max(1, round(rate / 2))  # in a step
        self._sound_steps = sound_steps
        self._began_ns = time.monotonic_ns()

    def step_ns(self, step):
        return self._began_ns + step * SECOND_NS + np.maximum(0, step - self._sound_steps) * PAUSE_NS

    def batch(self, rank, since_ns, until_ns):
        steps = np.arange(
            *(self._step_at(time_ns) + more for time_ns, more in ((since_ns, 0), (until_ns, 1)))
        )
        columns = self._columns(rank, steps)
        first, last = np.searchsorted(columns["time_ns"], [since_ns, until_ns])
        starts = self.step_ns(steps[steps >= self._sound_steps]).tolist() if rank == self.culprit else []
        node, source = rank // NODE, (wire.clock_id(), "native")
        return Batch(
            job=self.job,
            source=RankIdentity(rank, f"member-{rank}", f"node-{node}", f"node-{node}", 100 + rank, *source),
            until_ns=until_ns,
            position=int(2 * self.calls * steps[0] + first),
            columns=[array("q", columns[name][first:last].tobytes()) for name in Event._fields],
            groups=[
                Group(0, "world", "world", None),
                Group(1, f"tp-{node}", "tp", list(range(node * NODE, (node + 1) * NODE))),
            ],
            descriptions=[DESCRIPTION],
            pauses=[
                Pause(start_ns + 1, start_ns + PAUSE_NS, 2, "train.py:88 in log_step")
                for start_ns in starts
                if since_ns <= start_ns + PAUSE_NS < until_ns
            ],
            gc_threshold=700,
        )

    def _step_at(self, time_ns):
        slow_ns = max(0, time_ns - self.step_ns(self._sound_steps))
        return min(self._sound_steps, (time_ns - self._began_ns) // SECOND_NS) + slow_ns // (
            SECOND_NS + PAUSE_NS
        )

    def _columns(self, rank, steps):
        step, call, is_end = (
            grid.ravel() for grid in np.meshgrid(steps, range(self.calls), [0, 1], indexing="ij")
        )
        is_world, slot_ns = call == self.calls - 1, SECOND_NS // self.calls
        # The culprit is late from its first call on, its node from that call's end, and all from the last's.
        is_late = (rank == self.culprit) | (is_world & (is_end == 1))
        is_late |= (rank // NODE == self.culprit // NODE) & (call + is_end > 0)
        jitter = ((step * 7919 + call * 104729 + rank) * 2654435761 % 1000) / 50_000
        in_slot = np.where(is_end, 1, 1 - TRANSFER_SHARE - jitter) * slot_ns - 1
        time_ns = self.step_ns(step) + call * slot_ns + in_slot.astype(int)
        given = {
            "phase": is_end * END,
            "time_ns": time_ns + PAUSE_NS * (is_late & (step >= self._sound_steps)),
            "flags": BLOCKING,
            "backward": NO_BACKWARD,
            "call": step * self.calls + call,
            "operation": int(Operation.ALLREDUCE),
            "group": ~is_world,
            "nbytes": 4096 * (1 + is_world * self.calls),
            "peer": NO_PEER,
            "sequence": np.where(is_world, step, step * (self.calls - 1) + call),
        }
        return {name: np.zeros_like(step) + given.get(name, 0) for name in Event._fields}


class Ranks:
    """Each keeps a connection, and sends at the pace that the hub sets."""

    def __init__(self, simulation, port):
        self.events = self.seconds = 0  # of the ranks' own time
        self.slowest_reply = 0.0
        self._simulation, self._port = simulation, port

    async def run(self, rank):
        simulation, etag, slices = self._simulation, "none", None
        since_ns, interval = (
            int(simulation.step_ns(0)),
            batch_interval_ns(simulation.job.world_size) / SECOND_NS,
        )
        await asyncio.sleep(interval * (rank + 1) / simulation.job.world_size)
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**26)
        try:
            while True:
                before_ns, since_ns = since_ns, time.monotonic_ns()
                if (since_ns - before_ns) * simulation.calls > MAX_BATCH_CALLS * SECOND_NS:
                    sys.exit("The simulated ranks have fallen behind. Ask for fewer, or for a lower rate.")
                batch = simulation.batch(rank, before_ns, since_ns)
                self.events += len(batch.columns[0])
                batch = TimeSlices(*slices).cut(batch) if slices else batch
                body = wire.encode_request(wire.Request(batch, time.monotonic_ns(), None, "", etag))
                head = f"POST {wire.INGEST_PATH} HTTP/1.1\r\nHost: hub\r\n"
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                text = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                assert head.split()[1] == b"200", text
                reply = wire.decode_replies(text, 1)[0]
                etag, slices = reply.ranks[0] if reply.ranks else etag, reply.slices
                self.seconds += (since_ns - before_ns) / SECOND_NS
                self.slowest_reply = max(self.slowest_reply, (time.monotonic_ns() - since_ns) / SECOND_NS)
                await asyncio.sleep(reply.interval_seconds)
        finally:
            writer.close()


async def measure(size, options, port, pid):
    """The rate and the share of a core are those of the second half of the time before the fault."""
    simulation, url = Simulation(size, options.rate, options.sound_seconds), f"http://127.0.0.1:{port}"
    ranks, fault_at = Ranks(simulation, port), time.monotonic() + options.sound_seconds
    tasks = [asyncio.create_task(ranks.run(rank)) for rank in range(size)]
    await asyncio.sleep(options.sound_seconds / 2)
    ranks.events = ranks.seconds = ranks.slowest_reply = 0
    reading = asyncio.create_task(read(url, simulation.culprit, fault_at + options.seconds))
    began, cpu_seconds = time.monotonic(), _cpu_seconds(pid)
    await asyncio.sleep(options.sound_seconds / 2)
    rate, share = (
        size * ranks.events / ranks.seconds,
        (_cpu_seconds(pid) - cpu_seconds) / (time.monotonic() - began),
    )
    named_at, report, answers = await reading
    for task in tasks:
        task.result() if task.done() else task.cancel()
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "ranks": f"{size:,}",
        "events a second": f"{rate:,.0f}",
        "of a core": f"{share:.0%}",
        "memory": f"{int(status.partition('VmHWM:')[2].split()[0]) / 1000:.0f} MB",
        "named after": f"{named_at - fault_at:.0f} s" if named_at else "never",
        "slowest reply": f"{ranks.slowest_reply:.1f} s",
        **{
            f"/{route}, median and most": f"{np.median(s):.2f}, {max(s):.2f} s"
            for route, s in answers.items()
        },
        "last": f"{report['summary']}. {' '.join(report['notes'])}",
    }


async def read(url, culprit, until):
    """When the culprit was first named, the last report, and how long each answer took."""
    named_at, answers = None, {"metrics": [], "status": []}
    while time.monotonic() < until:
        for route, seconds in answers.items():
            await asyncio.sleep(random.uniform(0, 1))
            asked = time.monotonic()
            body = await asyncio.to_thread(get, f"{url}/{route}")
            seconds.append(time.monotonic() - asked)
        for finding in (report := json.loads(body))["findings"]:
            assert finding["ranks"] == [culprit], finding
            named_at = named_at or time.monotonic()
    return named_at, report, answers


def _cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def with_a_hub(size, options):
    port, (hubs_core, *others) = free_port(), sorted(CORES)
    with tempfile.TemporaryDirectory() as folder:
        os.sched_setaffinity(0, [hubs_core])
        hub = subprocess.Popen(
            [sys.executable, "-m", "collexport", "serve", "--listen", f"127.0.0.1:{port}"],
            env=clean_environment() | {"COLLEXPORT_RECORDING_DIR": folder},
            stdout=subprocess.DEVNULL,
        )
        os.sched_setaffinity(0, others or CORES)
        try:
            wait_for(lambda: get_json(f"http://127.0.0.1:{port}/healthz"), "the hub")
            return asyncio.run(measure(size, options, port, hub.pid))
        finally:
            hub.kill()
            hub.wait()


if __name__ == "__main__":
    CORES = os.sched_getaffinity(0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[400, 1000, 2000, 4096], help="multiples of eight"
    )
    parser.add_argument("--rate", type=float, default=246, help="events a second, of each rank")
    parser.add_argument("--sound-seconds", type=int, default=40, help="before the fault")
    parser.add_argument("--seconds", type=int, default=30, help="with the fault")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for size in options.ranks:
        print("; ".join(f"{name}: {value}" for name, value in with_a_hub(size, options).items()), flush=True)
