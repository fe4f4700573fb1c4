"""Hangs, mismatches and exits of ranks that the hub has not been tracking."""

from dataclasses import replace

import pytest

from collexport.agent.parts import Part
from collexport.protocol import wire
from collexport.protocol.events import BLOCKING, SECOND_NS, CallMetadata, Event, ExitInfo, Stack
from tests.simulation import faults, shapes
from tests.simulation.ranks import steps
from tests.simulation.served import Served

pytestmark = pytest.mark.usefixtures("few_tracked")

SIZE = 48
SEQUENCE, DESCRIPTION = map(Event._fields.index, ["sequence", "description"])


def verdict(report):
    return report.state, [(finding.kind, finding.ranks) for finding in report.findings]


def training(seconds):
    return shapes.tensor_and_data_parallel(faults.nothing, seconds, scale=5)


def impatient(batch):
    return replace(batch, job=replace(batch.job, hang_after_seconds=15))


def after(seconds, change):
    """For `alter`: changes each rank's batches once it has sent those of this many seconds."""
    first_ns = {}

    def alter(batch):
        age_ns = batch.until_ns - first_ns.setdefault(batch.source.rank, batch.until_ns)
        return change(impatient(batch)) if age_ns >= seconds * SECOND_NS else impatient(batch)

    return alter


def test_the_rank_that_others_wait_for_only_through_its_partner_is_named():
    fault = faults.during(lambda age: age > 3, faults.sleeps(1000, 21))
    job = Served(shapes.tensor_and_data_parallel(fault, 4, scale=5), SIZE, seconds=25, alter=impatient)
    assert verdict(job.last) == ("hung", [("hang", (21,))])
    assert job.ever_found() == {("hang", (21,), "unknown")}
    assert len(job.job.ranks) < SIZE / 2
    assert f"of the {SIZE} ranks were examined" in job.last.findings[0].evidence["details"][-1]


def test_a_hang_among_ranks_that_no_followed_one_meets_is_found():
    @steps(25)
    def program(rank, step):
        rank.work(1000 if rank.rank == 21 and step == 6 else 0.5)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])

    job = Served(program, SIZE, seconds=23, alter=impatient)
    assert verdict(job.last) == ("hung", [("hang", (21,))])


def test_a_frozen_node_is_named_although_its_agent_cannot_be_asked():
    frozen = tuple(range(40, 48))
    program = shapes.fsdp(faults.during(lambda age: age > 3, faults.sleeps(1000, *frozen)), 4, scale=5)

    def freeze(job):
        job.agents[5].is_alive = job.age < 3

    job = Served(program, SIZE, seconds=25, alter=impatient, on_tick=freeze)
    assert verdict(job.last) == ("hung", [("hang", frozen)])
    assert "(node-5) are silent" in job.last.summary


def test_a_node_that_is_only_cut_off_for_a_while_is_accused_of_nothing():
    def cut(job):
        job.agents[5].is_alive = not 6 < job.age < 16

    job = Served(training(30), SIZE, alter=impatient, on_tick=cut)
    assert not job.ever_found()
    assert "only 40 of 48 ranks report: nothing comes from ranks 40-47 (node-5)" in {
        r.summary for r in job.reports
    }
    assert job.last.ranks_reporting == SIZE


def test_a_node_that_dies_is_lost():
    def kill(job):
        if job.age > 4 and job.agents[5].is_alive:
            job.agents[5].vanish()

    job = Served(training(10), SIZE, on_tick=kill)
    assert verdict(job.last) == ("failed", [("rank_lost", tuple(range(40, 48)))])


def test_ranks_that_all_stand_still_outside_any_call_hang_with_no_rank_named():
    stack = Stack("MainThread", ["train.py:9 in load"], "train.py:9 in load", None, False)
    job = Served(training(3), SIZE, seconds=22, alter=after(5, lambda batch: replace(batch, stack=stack)))
    assert verdict(job.last) == ("hung", [("hang", ())])


def test_one_rank_that_works_while_all_others_stand_still_is_no_hang():
    def with_stack(batch):
        works = batch.source.rank == 21
        return replace(
            batch, stack=Stack("MainThread", ["train.py:9 in f"], None, None, False, is_working=works)
        )

    assert not Served(training(3), SIZE, seconds=22, alter=after(5, with_stack)).ever_found()


@pytest.mark.parametrize("odd", [(21,), (0, 6, 12, 24, 36)], ids=["an untracked rank", "all followed ranks"])
def test_the_minority_of_a_mismatch_is_that_of_all_ranks(odd):
    def describe(batch):
        columns = list(batch.columns)
        columns[DESCRIPTION] = [batch.source.rank in odd and number == 7 for number in columns[SEQUENCE]]
        kinds = [CallMetadata(0, "ALLREDUCE", ["float32"]), CallMetadata(1, "ALLREDUCE", ["int32"])]
        return replace(batch, columns=columns, descriptions=kinds)

    job = Served(shapes.ddp(faults.nothing, 9, scale=5), SIZE, alter=describe, shards=3)
    assert job.ever_found() == {("mismatch", odd, "unknown")}
    assert job.last.findings[0].nodes == tuple(f"node-{rank // 8}" for rank in odd)


def test_calls_that_differ_and_still_fit_are_no_mismatch():
    def describe(batch):
        kind, shapes = ("_ALLGATHER_BASE", [[8]]) if batch.source.rank == 21 else ("ALLGATHER", [[2, 4]])
        return replace(batch, descriptions=[CallMetadata(0, kind, ["float32"], shapes)])

    assert verdict(Served(shapes.ddp(faults.nothing, 9, scale=5), SIZE, alter=describe).last) == (
        "healthy",
        [],
    )


def ending(outcome_of):
    left = set()

    def leave(batch):
        if batch.source.rank in left or (outcome := outcome_of(batch.source.rank)) is None:
            return None if batch.source.rank in left else batch
        left.add(batch.source.rank)
        error = "ValueError: bad sample" if outcome == "failed" else None
        return replace(batch, farewell=ExitInfo(outcome, batch.until_ns, error))

    return after(5, leave)


def test_a_job_has_finished_once_all_its_ranks_have():
    job = Served(training(3), SIZE, seconds=8, alter=ending(lambda rank: "finished"))
    assert verdict(job.last) == ("finished", [])
    assert [info.collectives for info in job.last.ranks] == [3 * job.steps] * SIZE

    job = Served(training(3), SIZE, seconds=8, alter=ending(lambda rank: None if rank == 21 else "finished"))
    assert job.last.state != "finished"


def test_the_exception_of_an_untracked_rank_is_shown():
    job = Served(training(9), SIZE, alter=ending(lambda rank: "failed" if rank == 21 else None))
    assert verdict(job.last) == ("failed", [("rank_lost", (21,))])
    assert "ValueError: bad sample" in job.last.summary


def test_the_kill_of_an_untracked_rank_is_shown_with_its_last_call():
    latest = {}

    def remember(batch):
        if batch.source.rank != 21 or "killed" not in latest:
            latest[batch.source.rank] = batch
            return batch
        return None

    def kill(job):
        if job.age > 4 and not latest.get("killed"):
            batch, latest["killed"] = latest[21].without_events(latest[21].until_ns + 1), True
            seen = wire.Observation(batch.until_ns, -9, False, False)
            job.agents[2].exchange([Part.of(wire.encode_batch(batch, logged="", observation=seen))])

    job = Served(training(9), SIZE, alter=remember, on_tick=kill)
    assert verdict(job.last) == ("failed", [("rank_lost", (21,))])
    assert "SIGKILL" in job.last.summary
    assert job.last.findings[0].evidence["last_call"]["21"].startswith("ALLREDUCE #")


def test_dropped_events_of_an_untracked_rank_are_a_doubt_and_accuse_nobody():
    def program(rank):
        for _ in range(8):
            rank.work(0.5)
            yield from rank.collective()
        if rank.rank != 30:
            rank.issue(flags=BLOCKING)

    def keep(rank, event):
        return rank != 21 or event.call < 7

    job = Served(program, SIZE, seconds=25, keep=keep, alter=impatient)
    assert any("events were dropped" in report.summary for report in job.reports)
    assert job.ever_found() == {("hang", (30,), "unknown")}
