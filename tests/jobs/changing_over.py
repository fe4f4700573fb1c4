"""Changes to native capture in one forked process after another, while threads make calls.

The arguments are what else happens meanwhile (`calls`, `forks` or `exits`), and the number of processes.
"""

import os
import random
import sys
import threading
import time
from collections import Counter

import recorded
import torch
import torch.distributed as dist

import collexport
from collexport.native import background, builds
from collexport.probe.capture.install import kernels
from collexport.probe.transport import sender
from collexport.protocol.events import UNTIMED

THREADS = 3
FIRST_NATIVE_CALL = 1 << 48
MEANWHILE, ROUNDS = sys.argv[1], int(sys.argv[2])


def make_calls(group, is_done, made):
    """Threads share the default group too, so that they race for its count."""
    while not is_done():
        data = torch.ones(1 + made[group] % 5)
        if work := dist.all_reduce(data, group=group, async_op=made[group] % 2 == 1):
            work.wait()
        dist.all_reduce(data)
        made[group] += 1
        time.sleep(0)


def in_child(function, *arguments):
    if (pid := os.fork()) == 0:
        function(*arguments)
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def begin():
    collexport.enable(queue_size=2**20)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return [dist.new_group([0]) for _ in range(THREADS)]


def fork_until_native():
    while True:
        is_last = kernels.name == "native"
        if (pid := os.fork()) == 0:
            kernels.change_over(library)  # It has either all of the native kernel, or none.
            os._exit(kernels.name != "native")
        assert os.waitpid(pid, 0)[1] == 0
        if is_last:
            return


def one_round(seed):
    groups, made, stop = begin(), Counter(), threading.Event()
    threads = [threading.Thread(target=make_calls, args=(g, stop.is_set, made)) for g in groups]
    if MEANWHILE == "exits":
        dist.all_reduce(torch.ones(1), async_op=True)
        may_load.set()
        deadline = time.monotonic() + random.Random(seed).uniform(0, 0.1)
        make_calls(groups[0], lambda: time.monotonic() > deadline, made)
        return
    for thread in threads:
        thread.start()
    while len(made) < THREADS:
        time.sleep(0.001)
    may_load.set()
    if MEANWHILE == "forks":
        fork_until_native()
    while kernels.name != "native":
        time.sleep(0.001)
    enough = Counter({group: count + 20 for group, count in made.items()})
    while enough - made:
        time.sleep(0.001)
    stop.set()
    for thread in threads:
        thread.join()
    check([call for call in recorded.calls() if recorded.name(call[0]) == "ALLREDUCE"], made)
    os._exit(0)


def check(calls, made):
    by_group = {}
    for start, end in calls:
        by_group.setdefault(start.group, []).append(start.sequence)
        assert not end.flags & UNTIMED
    assert sorted(map(len, by_group.values())) == sorted([*made.values(), made.total()])
    assert all(sorted(numbers) == list(range(len(numbers))) for numbers in by_group.values())
    assert {start.call >= FIRST_NATIVE_CALL for start, _ in calls} == {False, True}


library, may_load = builds.find(), threading.Event()
builds.find = lambda: None
background.BackgroundBuild.poll = lambda self: may_load.is_set() and library
sender.INTERVAL_SECONDS = 0.02
sys.setswitchinterval(1e-5)
for seed in range(ROUNDS):
    in_child(one_round, seed)
