"""A hub whose analysis cannot take all events still counts them, finds what is stuck, and records it all."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.analysis.downsampling import controller, event_store
from collexport.analysis.downsampling.event_buffer import BACK
from collexport.analysis.downsampling.event_store import EventStore
from collexport.analysis.inputs import BatchReceived
from collexport.hub.jobs import registry as hub_jobs
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.events import BLOCKING, SECOND_NS, CallMetadata, Event, Operation
from collexport.recording.recorder import Archive
from collexport.recording.replay import replay
from collexport.recording.runs import Run
from tests.hub.feeding import feed, with_pauses
from tests.hub.test_large_jobs import samples
from tests.simulation import faults, shapes
from tests.simulation.probes import batches, job_info
from tests.simulation.ranks import BOOT_NS, play

DESCRIPTION, SEQUENCE = map(Event._fields.index, ["description", "sequence"])


@pytest.fixture
def allow(monkeypatch):
    def allow(events_per_second, stored_ratio=10**6):
        monkeypatch.setattr(controller, "STORED_RATIO", stored_ratio)
        monkeypatch.setattr(controller, "ALLOWANCE", events_per_second)
        monkeypatch.setattr(hub_jobs, "ALLOWANCE", events_per_second)
        monkeypatch.setattr(hub_jobs, "LEAST_ALLOWANCE", events_per_second / 8)

    return allow


def sums(jobs, *names):
    return {(s.name, *sorted(s.labels.items())): s.value for s in samples(jobs) if s.name.startswith(names)}


@pytest.mark.parametrize("shape", [shapes.many_buckets, shapes.prefetching, shapes.pipelined])
def test_the_counters_are_those_of_the_whole_analysis(shape, allow):
    def run():
        job, _ = feed(jobs := Jobs(True), shape(faults.sleeps(0.05, 1), 8), until_ns=BOOT_NS + 10 * SECOND_NS)
        return job.report.notes, sums(jobs, "collexport_collective"), sums(jobs, "collexport_wait")

    no_notes, calls, waits = run()
    allow(1)
    notes, counted, waited = run()
    assert notes != no_notes == ()
    assert counted == pytest.approx(calls)
    assert waited == pytest.approx(waits, abs=0.05 * max(waits.values()))


def test_the_recording_gives_the_same_report(allow, tmp_path):
    allow(300)
    jobs = Jobs(True, Archive(tmp_path, 10**8, "url"))
    job, logs = feed(jobs, with_pauses(30, culprit=21), job_info(size=32), clocks_ns=(0, 10**12))
    jobs.close()
    assert [finding.ranks for finding in job.report.findings] == [(21,)]
    assert sum("events a second" in line for log in logs for line in log) == 1
    again = replay(Run(job.recorder.path))
    assert (again.findings, again.ranks) == (job.report.findings, job.report.ranks)
    assert job.report.notes[0] in again.notes


def hanging(rank, steps=400, seconds=0.01):
    for _ in range(steps):
        rank.work(seconds)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])
        yield from rank.collective()
    if rank.rank != 2:
        rank.issue(flags=BLOCKING)


def test_a_hang_is_found_from_abridged_batches(allow):
    allow(100)
    job, _ = feed(Jobs(True), hanging, until_ns=BOOT_NS + 70 * SECOND_NS)
    assert [(finding.kind, finding.ranks) for finding in job.report.findings] == [("hang", (2,))]


def test_a_mismatch_in_the_middle_of_a_batch_is_found(allow):
    def describe(batch):
        columns = list(batch.columns)
        columns[DESCRIPTION] = [batch.source.rank == 3 and number == 333 for number in columns[SEQUENCE]]
        kinds = [CallMetadata(0, "ALLREDUCE", ["float32"]), CallMetadata(1, "ALLREDUCE", ["int32"])]
        return replace(batch, columns=columns, descriptions=kinds)

    def program(rank):
        for _ in range(800):
            rank.work(0.01)
            yield from rank.collective(Operation.ALLREDUCE)

    allow(100)
    job, _ = feed(Jobs(True), program, alter=describe)
    assert job.report.notes
    assert [(finding.kind, finding.ranks) for finding in job.report.findings] == [("mismatch", (3,))]


def test_a_fingerprint_that_is_lost_in_the_middle_of_a_batch_is_no_agreement(allow):
    def describe(batch):
        columns = list(batch.columns)
        columns[DESCRIPTION] = [batch.source.rank == 3 and number == 333 for number in columns[SEQUENCE]]
        return replace(batch, columns=columns, descriptions=[CallMetadata(0, "ALLREDUCE", ["float32"])])

    def program(rank):
        for _ in range(1500):
            rank.work(0.01)
            yield from rank.collective(Operation.ALLREDUCE)

    allow(300)
    report = feed(Jobs(True), program, alter=describe)[0].report
    assert (report.state, report.summary) == (
        "unknown",
        "1 of the calls of rank 3 could not be checked for a mismatch",
    )


def test_ranks_with_other_clocks_send_the_same_slices_and_the_straggler_is_still_found(allow):
    allow(2000, stored_ratio=0.4)
    program = shapes.fsdp(faults.collects(2, seconds=0.004, every=1), 60, scale=0.1)
    job, _ = feed(Jobs(True), program, clocks_ns=(0, 10**12))
    (finding,) = job.report.findings
    assert (finding.ranks, finding.cause) == ((2,), "gc")
    assert finding.lost_fraction == pytest.approx(0.004 / (0.004 + 0.01 + 6 * 0.001), abs=0.03)
    assert "The ranks send those of the same 25% of the time" in job.report.notes[0]
    assert (
        job.report.ranks[0].collectives < 0.75 * 6 * 60 / 0.02
    )  # the first seconds and the tails come on top
    assert job.report.ranks[0].dropped == 0


def test_the_report_tells_of_slices_before_the_first_has_begun(allow):
    allow(100, stored_ratio=0.1)
    job, _ = feed(Jobs(True), lambda rank: hanging(rank, 3000, 0.002), until_ns=BOOT_NS + 5 * SECOND_NS)
    assert "The ranks send those of the same" in job.report.notes[0]


def test_a_hang_between_two_slices_is_found(allow):
    allow(100, stored_ratio=1)
    job, _ = feed(Jobs(True), lambda rank: hanging(rank, 3000, 0.002), until_ns=BOOT_NS + 80 * SECOND_NS)
    assert job.report.ranks[0].collectives < 5000
    assert [(finding.kind, finding.ranks) for finding in job.report.findings] == [("hang", (2,))]


def test_a_full_store_drops_the_oldest_and_the_analysis_goes_on_after_them(allow, monkeypatch):
    monkeypatch.setattr(event_store, "MAX_EVENTS", 4000)
    allow(100)
    job, logs = feed(Jobs(True), shapes.fsdp(faults.collects(2, seconds=0.1, every=1), 90))
    assert (
        sum(len(block) for s in job.downsampler._scheduler.store.buffers.values() for block in s.blocks)
        <= 4000
    )
    assert [(finding.ranks, finding.cause) for finding in job.report.findings] == [((2,), "gc")]
    assert not any("internal error" in line for log in logs for line in log)


def test_enabling_again_is_no_flood_of_events():
    def enabled_again(batch):
        origin = 10**12 * (batch.until_ns > BOOT_NS + SECOND_NS)
        return replace(batch, source=replace(batch.source, origin=origin), position=origin + batch.position)

    job, _ = feed(Jobs(True), shapes.ddp(faults.nothing, 7), alter=enabled_again)
    assert 70 < job.downsampler.events_per_second < 100


def test_busy_jobs_share_the_allowance(allow):
    allow(100)
    jobs = Jobs(True)
    for name in ("one", "two"):
        feed(jobs, shapes.fsdp(faults.nothing, 2), job_info(name=name))
    assert [job.downsampler.allowance for job in jobs.all] == [50, 50]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(-(2**63), 2**63 - 1) | st.integers(0, 3)] * BACK), min_size=1))
def test_whatever_the_events_the_store_gives_them_back(events):
    (rank,) = play(shapes.ddp(faults.nothing, 0.1), size=1)
    batch = replace(next(batches(rank, job_info(size=1), BOOT_NS)), columns=list(zip(*events, strict=True)))
    (kept := EventStore(1)).add(BatchReceived(batch))
    assert [tuple(kept.buffers[0][number][:BACK]) for number in range(len(events))] == events
