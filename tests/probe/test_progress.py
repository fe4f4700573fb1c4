"""Whether a thread visibly works is judged on real threads."""

import subprocess
import sys
import threading
import time

import pytest

from collexport.probe.sampling import stacks
from collexport.probe.sampling.progress import ProgressMeter
from tests.harness import wait_for


def tokenises(done):
    while not done.is_set():
        str(done).split()


def evaluates_on_an_accelerator(done):
    for _ in iter(done.is_set, True):
        time.sleep(0.01)


def waits_for_a_worker(done):
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as worker:
        done.wait()
        worker.kill()


def reads_slowly(done):
    with open("/dev/zero", "rb") as file:
        while not done.wait(0.05):
            file.read(2**18)


def is_blocked(done):
    done.wait()


def spins(done):
    rounds = 0
    while not done.is_set():
        rounds += 1


def polls(done):
    for _ in range(3):
        while not done.is_set():
            time.sleep(0.01)


def retries(done):
    for _ in range(10**9):
        if done.is_set():
            break
        time.sleep(0.01)


@pytest.fixture
def sample():
    done, meter, threads = threading.Event(), ProgressMeter(), []

    def start(function):
        threads.append(thread := threading.Thread(target=function, args=[done]))
        thread.start()
        return lambda: stacks.sample(thread.ident, meter, has_device=False)

    yield start
    done.set()
    threads[0].join()


@pytest.mark.parametrize(
    "function", [tokenises, evaluates_on_an_accelerator, waits_for_a_worker, reads_slowly]
)
def test_work_is_seen(sample, function):
    take = sample(function)
    assert wait_for(lambda: take().is_working, "work to be seen", seconds=20)


@pytest.mark.parametrize("function", [is_blocked, spins, polls, retries])
def test_waiting_is_no_work(sample, function):
    take, seen = sample(function), []
    wait_for(lambda: seen.append(take().is_working) or len(seen) == 6, "six stacks")
    assert seen[2:] == [False] * 4
