import gc
import threading
import time

import pytest

from collexport.probe.sampling import gc_monitor


@pytest.fixture
def timeline():
    gc.disable()
    timeline = gc_monitor.GcMonitor()
    timeline.install()
    yield timeline
    timeline.remove()
    gc.enable()


def real_counts():
    return tuple(stats["collections"] for stats in gc.get_stats())


def test_a_collection_while_the_callbacks_are_being_made_is_counted(timeline, monkeypatch):
    make, collections = gc_monitor._callbacks, [gc.collect]

    def make_and_collect(*arguments):
        callbacks = make(*arguments)
        collections and collections.pop()(0)
        return callbacks

    monkeypatch.setattr(gc_monitor, "_callbacks", make_and_collect)
    timeline.remove()
    timeline.install()
    gc.collect(0)
    timeline.take_pauses()
    assert tuple(timeline.collections) == real_counts()


def test_counts_are_as_of_each_time_however_late_they_are_asked_for(timeline):
    times, expected = [], []
    for generation in [0, 0, 1, 2, 0]:
        times.append(time.monotonic_ns())
        expected.append(real_counts())
        gc.collect(generation)
    timeline.take_pauses()
    assert list(zip(*timeline.counts_at(times), strict=True)) == expected


def test_a_long_pause_names_the_users_line(timeline):
    heap = [[] for _ in range(200_000)]
    before = time.monotonic_ns()
    gc.collect()
    (pause,) = timeline.take_pauses()
    assert before <= pause.start_ns < pause.end_ns <= time.monotonic_ns()
    assert (pause.generation, timeline.pause_ns[2]) == (2, pause.end_ns - pause.start_ns)
    assert pause.where.startswith("test_gc_timeline.py:")
    assert pause.where.endswith(" in test_a_long_pause_names_the_users_line")
    del heap


def test_a_pause_on_another_thread_has_a_line_only_if_that_is_the_training_thread(timeline):
    def train():
        gc.collect()
        timeline.follow(threading.get_ident())
        gc.collect()

    (thread := threading.Thread(target=train)).start()
    thread.join()
    before, after = timeline.take_pauses()
    assert (before.where, after.where.endswith(" in train")) == (None, True)


def test_memory_is_bounded_and_the_totals_stay_right(timeline):
    for _ in range(gc_monitor.MAX_STAMPS):
        gc.collect(0)
    assert len(timeline.take_pauses()) == gc_monitor.MAX_STAMPS // 2
    assert tuple(column[0] for column in timeline.counts_at([time.monotonic_ns()])) == real_counts()


def test_collections_before_the_callbacks_are_installed_are_counted(timeline):
    timeline.remove()
    gc.collect(1)
    timeline.install()
    timeline.take_pauses()
    assert tuple(column[0] for column in timeline.counts_at([time.monotonic_ns()])) == real_counts()


def test_an_event_that_leaves_the_ring_some_batches_late_has_the_counts_of_its_time(timeline):
    then, expected = time.monotonic_ns(), real_counts()
    for _ in range(5):
        gc.collect(0)
        timeline.take_pauses()
    assert tuple(column[0] for column in timeline.counts_at([then])) == expected
