import sys
import threading

from collexport.protocol.events import CAPTURED_FIELDS
from collexport.protocol.ring import HEAD, Ring


def put(ring, first, second=0):
    ring.writer.put(first, second, *[0] * (CAPTURED_FIELDS - 2))


def test_records_come_out_in_order_across_the_end_of_the_memory():
    ring = Ring(5)
    for first in range(0, 30, 3):
        for value in range(first, first + 3):
            put(ring, value, -value)
        columns = ring.drain()
        assert list(columns[0]) == [-value for value in columns[1]] == [first, first + 1, first + 2]
    assert ring.dropped == 0


def test_a_full_ring_drops_the_newest_and_counts_them():
    ring = Ring(4)
    for value in range(10):
        put(ring, value)
    assert (list(ring.drain()[0]), ring.dropped) == ([0, 1, 2, 3], 6)
    put(ring, 10)
    assert list(ring.drain()[0]) == [10]


def test_a_writer_that_was_interrupted_costs_one_record():
    ring = Ring(8)
    put(ring, 1)
    ring._words[HEAD] += 1
    put(ring, 3)
    assert [list(ring.drain()[0]) for _ in range(3)] == [[1], [], [3]]
    assert ring.dropped == 1


def test_a_patient_ring_waits_for_a_slow_writer_for_that_many_drains():
    ring = Ring(8, max_drains=3)
    ring._words[HEAD] += 1
    put(ring, 2)
    assert [list(ring.drain()[0]) for _ in range(5)] == [[], [], [], [], [2]]
    assert ring.dropped == 1


def test_with_many_writers_each_record_is_taken_or_counted():
    ring, taken = Ring(64), []

    def write(writer):
        for value in range(20_000):
            put(ring, writer, value)

    writers = [threading.Thread(target=write, args=[writer]) for writer in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers):
            taken += zip(*ring.drain()[:2], strict=True)
    finally:
        sys.setswitchinterval(interval)
    taken += zip(*ring.drain()[:2], strict=True)
    assert len(set(taken)) == len(taken) == 80_000 - ring.dropped
