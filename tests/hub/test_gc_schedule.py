"""A hub with many ranks collects its garbage by a schedule of its own."""

import subprocess
import sys

SOURCE = """
import gc, weakref
from collexport.hub.process.gc_schedule import INTERVAL_NS, GcSchedule

class Cycle:
    def __init__(self):
        self.itself = self

schedule, early = GcSchedule(), Cycle()
schedule.tick(4096, 0), schedule.tick(4096, 0)
frozen, young = weakref.ref(early), weakref.ref(Cycle())
del early
many = [[] for _ in range(100_000)]
for ranks, now_ns in (4096, 1), (4096, INTERVAL_NS + 1), (8, INTERVAL_NS + 2), (8, INTERVAL_NS + 3):
    schedule.tick(ranks, now_ns)
    print(young() is None, frozen() is None, gc.isenabled())
"""


def test_cycles_are_freed_in_time_and_frozen_ones_when_the_large_job_has_gone():
    output = subprocess.run([sys.executable, "-c", SOURCE], capture_output=True, text=True, check=True).stdout
    expected = ["False False False", "True False False", "True False True", "True True True"]
    assert output.splitlines() == expected
