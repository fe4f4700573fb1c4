"""Real hub processes, fed over HTTP by simulated agents: `python -m benchmarks.hub --ranks N [--json]`.

With `--slow K`, the clocks of all processes run K times slower, so that few cores can stand in for many.
The shares of a core are then CPU seconds for each simulated second, and `named_after_seconds` is simulated
time. The ranks then join at the real pace, and begin to send sums once all have. The readers' times are real.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.hub_agents import run_agents
from benchmarks.hub_job import NODE, Job
from collexport.protocol.events import SECOND_NS
from collexport.protocol.wire import JOIN_SECONDS_PER_RANK
from tests.harness import clean_environment, free_port, get, wait_for

SLOW_CLOCK = Path(__file__).parent / "slow_clock"
# The agents of one process have two connections each.
NODES_PER_PROCESS = 4096
ONE_PROCESS_RANKS = 16_384
# A core keeps up with the agents, the shards and the hub of this many ranks.
RANKS_PER_CORE = 8_192
# A hub on Ray is up within this long.
START_SECONDS = 15
# The hub's share of a core is also taken over this long before the fault.
SOUND_SECONDS = 10


def processes_of(pid):
    """Returns the name and the CPU seconds of the hub and of each process below it, by their ids."""
    found = {}
    for stat in sorted(Path("/proc").glob("[0-9]*/stat"), key=lambda path: int(path.parent.name)):
        with suppress(OSError):
            name, _, rest = stat.read_text().partition("(")[2].rpartition(")")
            fields, own = rest.split(), int(stat.parent.name)
            if own == pid or int(fields[1]) in found:
                seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
                found[own] = "hub" if own == pid else name, seconds
    return found


def peak_megabytes(pid):
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1000
    return 0


def core_shares(before, after, seconds):
    """Returns the largest share among the processes of each name."""
    shares = Counter()
    for pid, (name, cpu_seconds) in after.items():
        shares[name] = max(shares[name], round((cpu_seconds - before.get(pid, (name, 0))[1]) / seconds, 2))
    return dict(shares.most_common(3))


class Reader:
    def __init__(self, url, job):
        self.seconds, self.unanswered = {"status": [], "metrics": []}, 0
        self.report, self.named_ns, self.innocent = {}, None, set()
        self._url, self._job = url, job

    def read_until(self, until_ns):
        while time.monotonic_ns() < until_ns:
            time.sleep(random.uniform(0, 0.5))
            route = "status" if random.random() < 0.7 else "metrics"
            asked = time.perf_counter()
            body = get(f"{self._url}/{route}")
            self.seconds[route].append(time.perf_counter() - asked)
            self.unanswered += body is None
            if body and route == "status":
                self.report = json.loads(body.rpartition(',"ranks":[')[0] + "}" if '"pid"' in body else body)
                named = {rank for finding in self.report["findings"] for rank in finding["ranks"]}
                self.innocent |= named - {self._job.culprit}
                self.named_ns = self.named_ns or (time.monotonic_ns() if self._job.culprit in named else None)


def joining_seconds(size):
    return int(JOIN_SECONDS_PER_RANK * size) + 3


def measure(size, options, url, pid):
    calls, began_ns = max(2, round(options.rate / 2)), time.monotonic_ns()
    joined_ns, quiet_ns = began_ns + joining_seconds(size) * SECOND_NS, 0
    if options.slow > 1:
        joined_ns = quiet_ns = int(os.environ["SLOW_CLOCK"].split()[1])
    sound_steps = (joined_ns - began_ns) // SECOND_NS + options.sound_seconds
    job = Job(size, calls, options.world_calls, began_ns, sound_steps, quiet_ns)
    stop, results, count = (
        multiprocessing.Event(),
        multiprocessing.Queue(),
        -(-size // NODE // NODES_PER_PROCESS),
    )
    agents = [
        multiprocessing.Process(
            target=run_agents, args=(job, range(n, size // NODE, count), url, stop, results)
        )
        for n in range(count)
    ]
    for process in agents:
        process.start()
    sound_seconds, reader = min(SOUND_SECONDS, options.sound_seconds), Reader(url, job)
    at_first = processes_of(pid)
    Reader(url, job).read_until(joined_ns)
    joining = core_shares(at_first, processes_of(pid), joining_seconds(size))
    Reader(url, job).read_until(job.fault_ns - sound_seconds * SECOND_NS)
    readings = [processes_of(pid)]
    reader.read_until(job.fault_ns)
    state_before = reader.report.get("state")
    readings.append(processes_of(pid))
    reader.read_until(job.fault_ns + options.seconds * SECOND_NS)
    readings.append(processes_of(pid))
    peaks = {own: peak_megabytes(own) for own in readings[-1]}
    stop.set()
    outcomes = [results.get() for _ in agents]
    sound, faulty = core_shares(*readings[:2], sound_seconds), core_shares(*readings[1:], options.seconds)
    return {
        "ranks": size,
        "events_per_second": 2 * calls * size,
        "shards_on_ray": options.shards,
        "clock_slowed_by": options.slow,
        "named_after_seconds": reader.named_ns
        and round(float(reader.named_ns - job.fault_ns) / SECOND_NS, 1),
        "innocent_ranks": sorted(reader.innocent),
        "busiest_core_share": max(*sound.values(), *faulty.values()),
        "core_shares": {"joining": joining, "sound": sound, "faulty": faulty},
        "peak_megabytes": max(peaks.values()),
        "all_processes_megabytes": sum(peaks.values()),
        **{
            f"{route}_seconds": {"median": round(statistics.median(own), 3), "slowest": round(max(own), 3)}
            for route, own in reader.seconds.items()
            if own
        },
        "unanswered_reads": reader.unanswered,
        "refusals": dict(sum((outcome["refusals"] for outcome in outcomes), Counter())),
        "slowest_reply_seconds": round(
            max(outcome["slowest_reply_ns"] for outcome in outcomes) / SECOND_NS, 1
        ),
        "state_before": state_before,
        "summary": " ".join([f"{reader.report.get('summary')}.", *reader.report.get("notes", ())]),
    }


def with_a_hub(size, options):
    """Without Ray, the hub has one core to itself."""
    address, (hubs_core, *others) = f"127.0.0.1:{free_port()}", sorted(cores := os.sched_getaffinity(0))
    command = [sys.executable, "-m", "collexport", "serve", "--listen", address]
    command += ["--ray", "local", "--shards", str(options.shards)] * bool(options.shards)
    with tempfile.TemporaryDirectory() as folder:
        os.sched_setaffinity(0, cores if options.shards else [hubs_core])
        environment = clean_environment() | {"COLLEXPORT_RECORDING_DIR": folder}
        hub = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        os.sched_setaffinity(0, cores if options.shards else others or cores)
        try:
            wait_for(lambda: get(f"http://{address}/healthz"), "the hub")
            result = measure(size, options, f"http://{address}", hub.pid)
            return result | {
                "recorded_megabytes": round(sum(f.stat().st_size for f in Path(folder).glob("*/*")) / 1e6, 1)
            }
        finally:
            os.sched_setaffinity(0, cores)
            hub.send_signal(signal.SIGTERM)
            hub.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=ONE_PROCESS_RANKS, help="a multiple of eight")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--shards", type=int, help="on Ray; by default 8 above 16,384 ranks, and else none")
    parser.add_argument("--slow", type=int, help="by default, as much as this machine's cores need")
    parser.add_argument("--rate", type=float, default=246, help="events a second, of each rank")
    parser.add_argument(
        "--world-calls", type=int, default=1, help="how many of a step's calls are with all ranks"
    )
    parser.add_argument(
        "--sound-seconds", type=int, default=25, help="after all have joined, before the fault"
    )
    parser.add_argument("--seconds", type=int, default=25, help="with the fault")
    options = parser.parse_args()
    if options.ranks < NODE or options.ranks % NODE:
        parser.error(f"--ranks must be a multiple of {NODE}")
    options.shards = 8 * (options.ranks > ONE_PROCESS_RANKS) if options.shards is None else options.shards
    options.slow = options.slow or max(
        1, round(options.ranks / (RANKS_PER_CORE * len(os.sched_getaffinity(0))))
    )
    if options.slow > 1 and "SLOW_CLOCK" not in os.environ:
        from_ns = time.monotonic_ns() + (START_SECONDS + joining_seconds(options.ranks)) * SECOND_NS
        path = os.pathsep.join(filter(None, [str(SLOW_CLOCK), os.environ.get("PYTHONPATH")]))
        slowed = {"SLOW_CLOCK": f"{options.slow} {from_ns}", "PYTHONPATH": path}
        os.execve(sys.executable, sys.orig_argv, os.environ | slowed)
    result = with_a_hub(options.ranks, options)
    print(
        json.dumps(result)
        if options.json
        else "\n".join(f"{name}: {value}" for name, value in result.items())
    )


if __name__ == "__main__":
    main()
