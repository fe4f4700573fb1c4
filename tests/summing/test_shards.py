"""The verdict does not depend on the shards, and none is given on the ranks of one that is down."""

from dataclasses import replace

import pytest

from collexport.hub.shards.shard import Shard
from tests.simulation import faults, shapes
from tests.simulation.served import Served

pytestmark = pytest.mark.usefixtures("few_tracked")


@pytest.mark.parametrize(
    "program",
    [
        shapes.tensor_and_data_parallel(faults.spends("data_loading", 0.2, 37), 14, scale=5),
        shapes.three_dimensions(faults.collects(45, 0.2, every=1), 14, scale=5),
    ],
    ids=["groups", "pipelines"],
)
def test_one_shard_and_eight_give_the_same_verdicts(program):
    def verdicts(job):
        return [
            (report.state, [(f.kind, f.ranks, f.cause) for f in report.findings]) for report in job.reports
        ]

    one, eight = (Served(program, 64, shards=count) for count in (1, 8))
    assert len(one.last.findings) == 1
    assert verdicts(one) == verdicts(eight)
    assert one.last.ranks == eight.last.ranks
    # The clocks' offsets are measured anew in each run.
    assert one.last.lost_fraction == pytest.approx(eight.last.lost_fraction, abs=0.002)
    assert len(set(eight.job.summing.sums.shard)) == 8


def test_the_ranks_of_a_dead_shard_are_unknown_until_it_is_back():
    def fail(job):
        number = job.job.summing.shard_of(21, job.job.run_id)
        if job.age > 12:
            job.shards.shards[number] = None if job.age < 30 else job.shards.shards[number] or Shard()
        seen[int(job.age)] = job.job.report, job.replies[22].report["state"]

    seen = {}
    program = shapes.ddp(faults.spends("data_loading", 0.2, 21), 40, scale=5)
    job = Served(program, 32, shards=4, on_tick=fail)
    assert job.ever_found() == {("straggler", (21,), "data_loading")}
    assert [finding.ranks for finding in seen[11][0].findings] == [(21,)]
    for report, _ in (seen[second] for second in range(13, 30)):
        assert (report.state, report.findings) == ("unknown", ())
        assert report.summary.endswith(
            "nothing comes from ranks 16-23 (node-2), as a shard of the hub is down"
        )
    assert seen[29][1] == "unknown"
    assert (job.last.ranks_reporting, [finding.ranks for finding in job.last.findings]) == (32, [(21,)])
    assert len({info.collectives for info in job.last.ranks}) == 1


def test_a_hang_is_blamed_on_no_rank_of_a_dead_shard():
    def fail(job):
        if job.age > 2:
            job.shards.shards[job.job.summing.shard_of(8, job.job.run_id)] = None

    def impatient(batch):
        return replace(batch, job=replace(batch.job, hang_after_seconds=10))

    program = shapes.fsdp(faults.during(lambda age: age > 3, faults.sleeps(1000, 29)), 4, scale=5)
    job = Served(program, 32, shards=4, seconds=22, on_tick=fail, alter=impatient)
    assert job.ever_found() == {("hang", (29,), "unknown")}


def test_a_hub_that_restarts_in_a_hang_finds_it_from_what_the_agents_have_kept():
    def restart(job):
        if job.age > 8 and not runs:
            runs.append(job.jobs.all.pop())
            job.cluster.tick(job.cluster.now_ns)
            job.jobs.receive = lambda *arguments: type(job.jobs).receive(job.jobs, *arguments, "sim")

    def impatient(batch):
        return replace(batch, job=replace(batch.job, hang_after_seconds=10))

    runs = []
    program = shapes.fsdp(faults.during(lambda age: age > 3, faults.sleeps(1000, 21)), 4, scale=5)
    job = Served(program, 32, seconds=30, on_tick=restart, alter=impatient)
    assert job.job.run_id != runs[0].run_id
    assert job.ever_found() == {("hang", (21,), "unknown")}
