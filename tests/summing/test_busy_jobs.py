"""A hub whose analysis cannot take all events still counts them, finds what is stuck, and records it all."""

from dataclasses import replace

import pytest

from collexport.hub.jobs.registry import Jobs
from collexport.hub.summing import load
from collexport.protocol.events import BLOCKING, SECOND_NS, CallMetadata, Event, Operation
from collexport.recording.recorder import Archive
from collexport.recording.replay import replay
from collexport.recording.runs import Run
from tests.hub.feeding import feed, with_pauses
from tests.hub.test_large_jobs import samples
from tests.simulation import faults, shapes
from tests.simulation.probes import job_info
from tests.simulation.ranks import BOOT_NS

DESCRIPTION, SEQUENCE = map(Event._fields.index, ["description", "sequence"])


@pytest.fixture
def allow(monkeypatch):
    return lambda events_per_second: monkeypatch.setattr(load, "ALLOWANCE", events_per_second)


def sums(jobs, *names):
    return {(s.name, *sorted(s.labels.items())): s.value for s in samples(jobs) if s.name.startswith(names)}


@pytest.mark.parametrize("shape", [shapes.many_buckets, shapes.prefetching, shapes.pipelined])
def test_the_counters_are_those_of_the_whole_analysis(shape, allow):
    def run():
        job, _ = feed(jobs := Jobs(True), shape(faults.sleeps(0.05, 1), 8), until_ns=BOOT_NS + 10 * SECOND_NS)
        return job.summing.is_on, sums(jobs, "collexport_collective"), sums(jobs, "collexport_wait")

    is_summed, calls, waits = run()
    allow(1)
    is_now_summed, counted, waited = run()
    assert (is_summed, is_now_summed) == (False, True)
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
    assert job.summing.is_on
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


def test_enabling_again_is_no_flood_of_events():
    def enabled_again(batch):
        origin = 10**12 * (batch.until_ns > BOOT_NS + SECOND_NS)
        return replace(batch, source=replace(batch.source, origin=origin), position=origin + batch.position)

    job, _ = feed(Jobs(True), shapes.ddp(faults.nothing, 7), alter=enabled_again)
    assert 70 < job.summing.load.events_per_second < 100


def test_busy_jobs_share_the_allowance(allow):
    allow(100)
    jobs = Jobs(True)
    for name in ("one", "two"):
        feed(jobs, shapes.fsdp(faults.nothing, 2), job_info(name=name))
    assert [job.summing.load.allowance for job in jobs.all] == [50, 50]
