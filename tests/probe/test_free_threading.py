"""Tests the ring on a Python that has no GIL to keep its writers apart."""

import subprocess

from tests.harness import PATIENCE_SECONDS, ROOT

WRITERS = """
import sys, threading
from collexport.protocol.events import CAPTURED_FIELDS
from collexport.protocol.ring import Ring

ring, count, together = Ring(200_000), 50_000, threading.Barrier(4)

def write():
    together.wait()
    for _ in range(count):
        ring.writer.put(*[0] * CAPTURED_FIELDS)

threads = [threading.Thread(target=write) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(len(ring.drain()[0]), ring.dropped, sys._is_gil_enabled())
"""


def test_threads_that_write_at_once_lose_no_record(program):
    command = [program("python3.14t", "see .ci/install-programs"), "-c", WRITERS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.stdout.split() == ["200000", "0", "False"], done.stderr
