"""Tests hangs outside calls, waits that recur, and what a finding on a hang shows."""

import signal
import tracemalloc

import pytest

from collexport.protocol.events import (
    BLOCKING,
    END,
    NO_PEER,
    START,
    CallMetadata,
    Device,
    Event,
    ExitInfo,
    Group,
    HandledError,
    Joining,
    Operation,
)
from tests.analysis.test_failures import Script, waiting_for_rank_3

WORKING = {"is_working": True}
ERROR = HandledError("ValueError: bad sample", "train.py:7 in load")


def watch(job, seconds, ranks=range(4), **fields):
    """The ranks send stacks whenever they are asked. Returns the last findings; none may come earlier."""
    for _ in range(seconds):
        assert not job.after(0), job.verdict
        for rank in ranks:
            (job.send_stack if job.verdict.wants_stacks else job.send)(
                rank, **{name: v for name, v in fields.items() if job.verdict.wants_stacks or name != "shows"}
            )
        job.seconds += 1
    return job.after(0)


def wait_for_rank_3(job, seconds, site="train.py:9 in generate", **fields):
    calls = [job.start(rank, site=site, **fields) for rank in range(3)]
    job.seconds += seconds
    for rank, call in enumerate([*calls, job.start(3, site=site, **fields)]):
        job.end(rank, call)


@pytest.mark.parametrize(
    ("site", "pause", "fields", "limit"),
    [
        ("train.py:9 in generate", 500, {}, 300),
        ("train.py:9 in generate", 500, {"timeout_seconds": 200}, 195),
        ("train.py:20 in reward", 10, {}, 300),
        ("train.py:20 in reward", 500, {}, 60),
        ("train.py:9 in generate", 6000, {}, 60),
    ],
    ids=["again", "before the timeout", "right after", "elsewhere", "long after"],
)
def test_after_a_long_wait_has_ended_only_a_much_longer_one_is_a_hang(site, pause, fields, limit):
    job = Script()
    wait_for_rank_3(job, 100)
    for _ in range(pause // 10):
        job.seconds += 10
        job.step()
    for rank in range(3):
        job.start(rank, site=site, **fields)
    assert watch(job, limit) == [("hang", (3,))]


def test_a_wait_that_was_expected_excuses_no_other():
    job = Script()
    calls = [job.start(rank) for rank in range(3)]
    job.send(3, expects_wait=True)
    job.seconds += 100
    for rank, call in enumerate([*calls, job.start(3)]):
        job.end(rank, call)
    for rank in range(3):
        job.start(rank)
    assert watch(job, 60) == [("hang", (3,))]


def test_ranks_that_all_stand_still_outside_any_call_hang_with_no_rank_to_blame():
    job = Script()
    job.step()
    assert watch(job, 60) == [("hang", ())]
    (finding,) = job.verdict.findings
    assert (job.verdict.state, finding.where, finding.cause) == ("hung", "train.py:1 in f", "blocked")
    assert finding.evidence["stacks"] == [{"ranks": [0, 1, 2, 3], "frames": ["train.py:1 in f"]}]
    job.step()
    assert job.after(1) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"shows": WORKING},
        {"expects_wait": True},
        {"shows": {"waits_for_device": True}},
        {"device": Device("cuda", 0, None, has_graphs=True, busy_since_ns=1)},
    ],
    ids=["works", "expected", "waits for its GPU", "replays graphs"],
)
def test_no_standstill_while_one_rank_may_make_progress(fields):
    job = Script()
    job.step()
    for _ in range(200):
        for rank in range(4):
            job.send_stack(rank, **fields if rank == 2 else {})
        assert job.after(1) == []


def test_a_single_rank_that_makes_no_calls_does_not_hang():
    assert watch(Script(1), 200, ranks=[0]) == []


def test_steps_that_are_just_that_long_hang_only_once():
    job = Script()
    job.step()
    assert watch(job, 60) == [("hang", ())]
    job.seconds += 20
    for _ in range(3):
        job.step()
        assert watch(job, 80) == []


def test_a_rank_that_works_degrades_the_job_and_hangs_it_once_it_stops():
    job = waiting_for_rank_3()
    assert watch(job, 60, shows=WORKING) == [("hang", (3,))]
    (working,) = job.verdict.findings
    assert (job.verdict.state, working.since) == ("degraded", "2026-01-01T11:59:00Z")
    for _ in range(31):
        job.send_stack(3)
        job.after(1)
    assert (job.verdict.state, job.verdict.findings[0].id == working.id) == ("hung", False)


def test_a_rank_whose_gpu_is_stuck_is_not_working():
    job = waiting_for_rank_3()
    watch(job, 60, [3], shows=WORKING, device=Device("cuda", 0, None, behind_since_ns=job.now_ns))
    assert job.verdict.state == "hung"


@pytest.mark.parametrize(("present", "missing"), [([0, 1, 2], (3,)), ([2], (0,)), ([0, 1, 2, 3], ())])
def test_ranks_that_have_not_joined_are_named_before_the_timeout(present, missing):
    job = Script(present=present)
    joining = Joining(job.now_ns, timeout_seconds=30)
    assert watch(job, 25, present, is_connecting=True, joining=joining) == [("hang", missing)]
    assert (f"rank {missing[0]} has not joined" if missing else "cannot connect") in job.verdict.findings[
        0
    ].summary


def rank_0_outlives_training():
    job = Script(2)
    job.step()
    fields = {"farewell": ExitInfo("finished", job.now_ns), "keeps_reporting": True}
    for rank in range(2):
        job.send(rank, **fields)
    job.exit(1, 0)
    return job, fields


def test_a_rank_that_never_exits_hangs_until_it_does():
    job, fields = rank_0_outlives_training()
    assert (watch(job, 60, [0], **fields), job.verdict.state) == ([("hang", (0,))], "hung")
    job.exit(0, 0)
    assert (job.after(1), job.verdict.state) == ([], "finished")


def test_work_after_training_is_watched_only_for_a_while():
    job, fields = rank_0_outlives_training()
    assert (watch(job, 62, [0], shows=WORKING, **fields), job.verdict.state) == ([], "finished")
    assert (watch(job, 200, [0], **fields), job.verdict.state) == ([], "finished")


def test_a_job_is_not_finished_before_its_exit_codes_are_known():
    job, _ = rank_0_outlives_training()
    assert (job.after(3), job.verdict.state) == ([], "unknown")
    job.exit(0, 1)
    assert (job.after(1), job.verdict.state) == ([("rank_lost", (0,))], "failed")


@pytest.mark.parametrize("size", [2, 4])
def test_a_mismatch_in_a_clean_up_shows_the_exception(size):
    job = Script(size)
    job.start(0)
    for rank in range(1, size):
        job.start(rank, Operation.BARRIER, handling=ERROR)
    assert job.after(1) == [("mismatch", tuple(range(1, size)))]
    (finding,) = job.verdict.findings
    assert finding.summary.endswith("handling ValueError: bad sample, raised at train.py:7 in load")
    assert finding.where == ERROR.where


@pytest.mark.parametrize("calls", [False, True], ids=["blocked", "in a call of its own"])
def test_a_hang_in_a_clean_up_shows_the_exception(calls):
    job = waiting_for_rank_3()
    if calls:
        job.start(3, ranks=(0, 1, 2, 3))
    for rank in [0, 1, 2, 3] * 2:
        job.send_stack(rank, shows={"handling": ERROR if rank == 3 else None})
    assert job.after(70) == [("hang", (3,))]
    assert job.verdict.findings[0].evidence["exception"] == ERROR.text


def test_side_threads_are_shown_where_they_differ_from_the_peers():
    job = waiting_for_rank_3()
    for rank in range(4):
        threads = [("logger", ["log.py:1 in idle"]), ("writer", [f"save.py:{rank // 3} in write"])]
        job.send_stack(rank, shows={"other_threads": threads})
    job.after(70)
    shown = [stack for stack in job.verdict.findings[0].evidence["stacks"] if "thread" in stack]
    assert shown == [{"ranks": [3], "thread": "writer", "frames": ["save.py:1 in write"]}]


def test_each_rank_is_put_at_its_own_line_and_what_is_left_out_is_counted():
    job = Script(12)
    for rank in range(6):
        job.start(rank, site=f"train.py:{rank} in step")
    for rank in [*range(6, 12)] * 2:
        job.send_stack(rank, line=rank)
    job.after(70)
    (finding,) = job.verdict.findings
    assert "rank 7 (node) is blocked at train.py:7 in f" in finding.summary
    assert "; and 2 more; " in finding.summary
    assert finding.evidence["details"].count("and 2 more") == 2
    assert (len(finding.evidence["places"]), len(finding.evidence["stacks"])) == (6, 6)


def test_a_hub_that_has_missed_the_beginning_shows_no_counts():
    job = Script()
    for rank in range(4):
        job.skip_calls(rank, 50)
        job.end(rank, job.start(rank))
    for rank in range(3):
        job.start(rank)
    assert job.after(70) == [("hang", (3,))]
    assert "collectives" not in job.verdict.findings[0].evidence


def test_a_hung_job_that_falls_silent_keeps_its_finding_as_stale():
    job = waiting_for_rank_3()
    job.after(70)
    assert (job.after(10, silent=range(4)), job.verdict.state) == ([("hang", (3,))], "hung")
    (finding,) = job.verdict.findings
    assert (finding.evidence["stale"], "stale" in finding.summary) == (True, True)


def send_call(job, rank, number, group, description):
    start = Event(
        START, job.now_ns, BLOCKING, -1, number, Operation.ALLREDUCE, 0, number, 4, NO_PEER, 0, 0, 0, 0, 0
    )
    events = start, start._replace(phase=END)
    job.send(rank, *events, groups=[Group(0, group, "other", None)], descriptions=description)
    return events


def test_a_lost_fingerprint_is_counted_and_is_compared_if_it_comes_later():
    job = Script(2)
    job.step()
    send_call(job, 0, 9, "group", [CallMetadata(9, "ALLREDUCE", ["float32"])])
    events = send_call(job, 1, 9, "group", [])
    assert (job.after(1), job.verdict.doubt) == (
        [],
        "1 of the calls of rank 1 could not be checked for a mismatch",
    )
    job.send(1, *events, descriptions=[CallMetadata(9, "ALLREDUCE", ["int32"])], again=True)
    assert (job.after(1), job.verdict.doubt) == ([("mismatch", (0, 1))], "")


def test_neither_the_verdict_nor_the_memory_depends_on_how_many_groups_have_gone():
    job, sizes = Script(2), []
    tracemalloc.start()
    for number in range(6000):
        for rank in range(2):
            send_call(job, rank, number, str(number), [CallMetadata(number, "ALLREDUCE", site=str(rank))])
        sizes += [tracemalloc.get_traced_memory()[0]] * (number in (2999, 5999))
    tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0]
    for rank in range(2):
        job.end(rank, job.start(rank, site=str(rank)))
    job.start(0)
    assert job.after(70) == [("hang", (1,))]
    evidence = job.verdict.findings[0].evidence
    assert (evidence["collectives"], len(evidence["parted"]["sides"])) == ({"0": 2, "1": 1}, 2)


@pytest.mark.parametrize(
    ("exits", "state", "findings"),
    [
        ([(-signal.SIGKILL, False)] * 2, "failed", []),
        ([(None, False)] * 2, "failed", []),
        ([(None, None)] * 2, "failed", []),
        ([(None, True)] * 2, "stopped", []),
        ([(-signal.SIGKILL, True)] * 2, "stopped", []),
        ([(None, False), (None, True)], "failed", [("rank_lost", (0,))]),
    ],
    ids=["killed", "killed elsewhere", "vanished", "stopped elsewhere", "killed after SIGTERM", "one killed"],
)
@pytest.mark.parametrize("apart", [0.01, 0.7])
def test_only_a_job_that_was_asked_to_stop_is_stopped(exits, state, findings, apart):
    job = Script(2)
    for rank, (code, got_sigterm) in enumerate(exits):
        job.exit(rank, code, rank * apart, got_sigterm)
    assert (job.after(3), job.verdict.state) == (findings, state)


def test_missing_ranks_are_named_together_although_one_sends_its_stacks_later():
    job = Script(3)
    job.start(0)
    job.seconds += 59
    for _ in range(2):
        job.send_stack(2)
    assert job.after(1) == []
    for _ in range(2):
        job.send_stack(1)
    assert job.after(0) == [("hang", (1, 2))]


def test_a_hang_shows_the_ranks_that_wait_behind_it_although_they_began_later():
    job = Script()
    job.start(2, ranks=(2, 3))
    job.seconds += 30
    job.start(0, ranks=(0, 2))
    job.start(1, Operation.RECV, peer=0)
    assert job.after(35) == [("hang", (3,))]
    places = job.verdict.findings[0].evidence["places"]
    assert sorted((place["ranks"], place["missing"]) for place in places) == [
        ([0], [2]),
        ([1], [0]),
        ([2], [3]),
    ]


def test_of_several_missing_ranks_with_unseen_calls_none_is_named():
    job = Script()
    for rank in 0, 1:
        job.start(rank)
    assert watch(job, 60, unseen_calls=["DeepEP"]) == [("hang", ())]
    assert job.verdict.findings[0].evidence["missing"] == [2, 3]


def test_a_hang_may_yet_end_if_one_of_its_missing_ranks_works():
    job = Script()
    for rank in 0, 1:
        job.start(rank)
    job.seconds += 59
    for _ in range(2):
        job.send_stack(2)
        job.send_stack(3, shows=WORKING)
    assert job.after(1) == [("hang", (2, 3))]
    assert (job.verdict.state, job.verdict.findings[0].evidence["may_end"]) == ("hung", True)
