"""One case of benchmarks/overhead.py. It reads orders, and answers each with a figure."""

import functools
import heapq
import itertools
import json
import os
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from transformer import Transformer, loss_on_next_batch

import collexport
from collexport.probe.sampling.thread_stats import thread_cpu_ns

CALLS = 300
RATE = 1000
tensor = torch.ones(4)
shape_numbers = itertools.count()


def capture():
    if os.environ["COLLEXPORT_DISABLED"] == "1":
        return None
    while not (ranks := collexport.status().ranks):
        time.sleep(0.05)
    return ranks[0].capture


def calls(is_async, is_varying):
    """Microseconds of this process's CPU time but for our background thread's, so gloo's counts too."""
    with torch.profiler.profile() if os.environ.get("WITH_PROFILER") else nullcontext():
        for count in (CALLS // 10, CALLS):
            tensors = [_with_new_shape() if is_varying else tensor for _ in range(count)]
            began_ns = time.process_time_ns() - _background_ns()
            for each in tensors:
                if work := dist.all_reduce(each, async_op=is_async):
                    work.wait()
        return (time.process_time_ns() - _background_ns() - began_ns) / CALLS / 1000


def steps():
    """Milliseconds of CPU time, of all threads: on a shared machine that varies less than the wall's."""
    model, optimizer, data = _training()
    for count in (1, 5):
        began_ns = time.process_time_ns()
        for _ in range(count):
            optimizer.zero_grad()
            loss_on_next_batch(model, data).backward()
            optimizer.step()
    return (time.process_time_ns() - began_ns) / count / 1e6


def paced(seconds=2):
    """The calls come ten at a time, or the sleeps would cost more than they do."""
    began_ns, due = time.process_time_ns(), time.monotonic()
    for _ in range(seconds * RATE // 10):
        for _ in range(10):
            dist.all_reduce(tensor)
        time.sleep(max(0, (due := due + 10 / RATE) - time.monotonic()))
    return (time.process_time_ns() - began_ns) / seconds / 1e7


def gil(seconds=10):
    """By how much our thread's CPU time advances while this one, which always wants the GIL, stands still."""
    native_id, holds = _background().native_id, []
    os.sched_setaffinity(native_id, CORES - {min(CORES)} or CORES)
    due, before_ns = time.monotonic(), thread_cpu_ns(native_id)
    for _ in range(seconds * RATE):
        dist.all_reduce(tensor)
        due += 1 / RATE
        while True:
            if (now_ns := thread_cpu_ns(native_id)) - before_ns > 50_000:
                holds.append((now_ns - before_ns) / 1e6)
            before_ns = now_ns
            if time.monotonic() >= due:
                break
    return heapq.nlargest(3, holds)


def memory(count):
    for _ in range(count):
        dist.all_reduce(tensor)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _with_new_shape():
    """No shape comes again within 10,000 calls. The tensors are empty, so that their size costs nothing."""
    return torch.ones(0, 1 + next(shape_numbers) % 10_000)


def _background():
    return next((thread for thread in threading.enumerate() if thread.name == "collexport"), None)


def _background_ns():
    return thread_cpu_ns(thread.native_id) if (thread := _background()) else 0


@functools.cache
def _training():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Transformer())
    return model, torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(0)


if __name__ == "__main__":
    CORES = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(CORES)])  # the hub then keeps to the others
    collexport.enable()
    dist.init_process_group(sys.argv[1], store=dist.HashStore(), rank=0, world_size=1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)
    dist.destroy_process_group()
