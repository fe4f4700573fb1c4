"""Each of these jobs would get a wrong rank or a false finding from a simpler rule for stuck jobs."""

import signal

import pytest

from collexport.analysis import bounded
from collexport.protocol.events import (
    BLOCKING,
    DEVICE,
    FAILED,
    OPEN_ENDED,
    REJECTED,
    UNTIMED,
    Device,
    ExitInfo,
    Joining,
    Operation,
)
from tests.analysis.test_failures import Script, waiting_for_rank_3
from tests.analysis.test_hang_shapes import WORKING, send_call, wait_for_rank_3, watch

IN_TORCH = {"in_torch_wait": True}


def test_a_server_may_wait_for_any_source_until_all_ranks_wait():
    job = Script(3)
    job.start(0, Operation.RECV)
    assert job.after(70) == []
    for rank in 1, 2:
        job.start(rank, Operation.RECV)
    assert job.after(70) == [("hang", ())]


def test_a_receive_from_any_source_waits_for_the_only_rank_that_could_send():
    job = Script(2)
    job.start(0, Operation.RECV)
    assert job.after(70) == [("hang", (1,))]


def test_a_broadcast_that_lacks_its_root_is_no_part_of_a_cycle():
    job = Script(3)
    job.start(0, Operation.BROADCAST, root=2)
    job.start(1, Operation.RECV, peer=0)
    assert job.after(70) == [("hang", (2,))]


def test_a_rank_that_a_cycle_waits_for_is_no_part_of_it():
    job = Script()
    job.start(0, ranks=(0, 1, 2))
    job.start(1, Operation.RECV, peer=0)
    job.start(2, Operation.RECV, peer=3)
    assert job.after(70) == [("hang", (0, 1))]


def test_a_host_that_has_run_ahead_of_its_stuck_gpu_makes_no_cycle():
    job = Script(2)
    job.start(0, flags=BLOCKING | DEVICE)
    job.start(1, Operation.BARRIER, ranks=(0, 1))
    device = Device("cuda", 0, None, behind_since_ns=job.now_ns)
    job.seconds += 70
    job.send(1, device=device)
    assert job.after(0) == [("hang", (1,))]


@pytest.mark.parametrize(
    ("flags", "shows", "goes_on"), [(DEVICE, {}, False), (0, IN_TORCH, False), (DEVICE, IN_TORCH, True)]
)
def test_a_receive_that_is_only_posted_is_no_wait(flags, shows, goes_on):
    job = Script(2)
    job.start(0, Operation.RECV, peer=1, flags=flags)
    if goes_on:
        job.step()
    job.send_stack(0, shows=shows)
    assert job.after(70) == []


@pytest.mark.parametrize(("ranks", "findings"), [([0, 1], []), ([0], [("hang", (1,))])])
def test_a_call_whose_end_a_gpu_does_not_show_is_over_unless_it_lacks_a_rank(ranks, findings):
    job = Script(2)
    for rank in ranks:
        job.end(rank, job.start(rank, flags=DEVICE | OPEN_ENDED), OPEN_ENDED | UNTIMED)
    assert job.after(70) == findings


def test_a_listening_thread_is_no_wait_while_another_thread_trains():
    job = Script(2)
    job.start(0, Operation.RECV, peer=1, thread="listener")
    for _ in range(7):
        job.step(thread="trainer")
        assert job.after(10) == []


def test_a_rank_whose_events_were_dropped_is_not_named_while_it_may_be_in_the_call():
    job = waiting_for_rank_3()
    job.send_stack(3, shows=IN_TORCH, dropped=1)
    assert job.after(70) == [("hang", ())]


def test_a_silent_rank_that_has_finished_the_call_is_not_named():
    job = waiting_for_rank_3()
    job.end(3, job.start(3))
    assert job.after(70, silent=[3]) == [("hang", ())]


def test_a_rank_that_has_called_disable_is_neither_missed_nor_lost():
    job = waiting_for_rank_3()
    job.send(3, farewell=ExitInfo("disabled", job.now_ns))
    job.exit(3, 1)
    assert job.after(70) == [("hang", ())]


def test_a_rank_whose_connection_is_back_is_not_lost():
    job = Script()
    job.exit(3, None)
    assert job.after(2) == [("rank_lost", (3,))]
    job.detector.add_reconnect(3)
    assert (job.after(1), job.verdict.state) == ([], None)


def test_a_wait_for_a_silent_rank_in_expect_wait_stays_expected():
    job = waiting_for_rank_3()
    job.send(3, expects_wait=True)
    assert (job.after(700, silent=[3]), job.verdict.state) == ([], None)
    assert job.verdict.expected_wait == "the job waits, as expected by rank 3"
    job.send(3)
    assert watch(job, 60) == [("hang", (3,))]


def test_ranks_do_not_stand_still_while_one_is_not_heard():
    job = Script(present=[0, 1, 2])
    assert watch(job, 100, [0, 1, 2]) == []


@pytest.mark.parametrize(("is_polling", "limit"), [(False, 600), (True, 60)], ids=["compiles", "stale lock"])
def test_ranks_that_all_compile_get_longer_unless_they_poll(is_polling, limit):
    job = Script(2)
    job.step()
    assert watch(job, limit, [0, 1], shows={"activity": "compiling", "is_polling": is_polling})


def test_a_rank_that_falls_silent_while_it_saves_keeps_its_longer_limit():
    job = waiting_for_rank_3()
    job.send_stack(3, "checkpoint")
    assert job.after(590, silent=[3]) == []
    assert job.after(10, silent=[3]) == [("hang", (3,))]


def test_a_gpu_is_not_stuck_while_its_host_moves_on():
    job = waiting_for_rank_3()
    device = Device("cuda", 0, None, busy_since_ns=job.now_ns)
    job.seconds += 70
    for line in 1, 2:
        job.send_stack(3, line=line, shows=WORKING, device=device)
    assert (job.after(0), job.verdict.state) == ([("hang", (3,))], "degraded")


def test_a_shorter_wait_does_not_lower_the_limit_that_a_longer_one_has_set():
    job = Script()
    for seconds in 100, 25:
        wait_for_rank_3(job, seconds)
    for rank in range(3):
        job.start(rank, site="train.py:9 in generate")
    assert job.after(200) == []


def test_a_hang_ends_when_the_ranks_move_although_one_is_silent():
    job = waiting_for_rank_3()
    job.after(70)
    job.seconds += 1
    job.start(0, ranks=(0, 3))
    assert job.after(0, silent=[1, 2]) == []


def test_a_hang_outlasts_the_timeout_of_its_calls():
    job = Script(2)
    call = job.start(0, timeout_seconds=30)
    assert watch(job, 25, [0, 1]) == [("hang", (1,))]
    job.seconds += 5
    job.end(0, call, FAILED)
    assert job.after(1) == [("hang", (1,))]
    job.send(0, farewell=ExitInfo("failed", job.now_ns, "RuntimeError: timed out"))
    job.exit(1, -signal.SIGTERM)
    assert (job.after(2), job.verdict.state) == ([("hang", (1,))], "failed")


def test_a_mismatch_explains_the_hang_and_the_abort_that_follow_it():
    job = Script(3)
    job.start(0)
    job.start(1, Operation.BARRIER)
    assert (job.after(70), job.verdict.state) == ([("mismatch", (0, 1))], "hung")
    job.exit(2, -signal.SIGABRT)
    assert job.after(2) == [("mismatch", (0, 1))]


def test_a_mismatch_that_the_job_has_survived_explains_no_later_hang():
    job = Script(2)
    for rank, dtype in enumerate(["int32", "float32"]):
        job.end(rank, job.start(rank, dtypes=[dtype]))
    job.after(1)
    job.seconds += 20
    job.start(0)
    assert job.after(70) == [("hang", (1,)), ("mismatch", (0, 1))]


def test_a_list_and_a_flat_tensor_are_no_mismatch():
    job = Script(2)
    job.start(0, Operation.ALLGATHER, op_type="ALLGATHER", shapes=[[2], [2]])
    job.start(1, Operation.ALLGATHER, op_type="_ALLGATHER_BASE", shapes=[[4]])
    assert job.after(5) == []


@pytest.mark.parametrize(("length", "findings"), [(8, []), (2, [("mismatch", (0, 1))])])
def test_a_receives_buffer_may_be_larger_than_the_message_but_not_smaller(length, findings):
    job = Script(2)
    job.start(1, Operation.RECV, peer=0, nbytes=length, shapes=[[length]])
    job.start(0, Operation.SEND, peer=1, nbytes=4, shapes=[[4]])
    assert job.after(5) == findings


def test_ranks_that_all_fail_in_a_collective_are_not_lost():
    job = Script(2)
    for rank in range(2):
        job.end(rank, job.start(rank), FAILED)
        job.send(rank, farewell=ExitInfo("failed", job.now_ns, "RuntimeError: connection reset"))
    assert (job.after(2), job.verdict.state) == ([], "failed")


def test_a_rank_whose_call_is_rejected_has_failed_by_itself():
    job = Script(2)
    job.end(1, job.start(1), FAILED | REJECTED)
    job.send(1, farewell=ExitInfo("failed", job.now_ns, "RuntimeError: unsupported dtype"))
    assert job.after(2) == [("rank_lost", (1,))]


def test_a_rank_that_the_launcher_ends_after_a_collective_has_failed_is_not_lost():
    job = Script()
    job.end(0, job.start(0), FAILED)
    job.exit(1, -signal.SIGTERM, after=1)
    assert (job.after(3), job.verdict.state) == ([], "failed")


def test_a_rank_that_gives_up_in_init_is_not_lost():
    job = Script(present=[0])
    farewell = ExitInfo("failed", job.now_ns, "DistStoreError: timed out")
    job.send(0, is_connecting=True, joining=Joining(job.now_ns, 1), farewell=farewell)
    assert (job.after(2), job.verdict.state) == ([], "failed")


def test_a_rank_that_leaves_after_its_part_of_a_call_is_not_lost():
    job = Script(3)
    job.start(0, Operation.BROADCAST)
    job.end(1, job.start(1, Operation.BROADCAST))
    job.exit(1, 0)
    assert job.after(5) == []


def test_ctrl_c_stops_the_job_although_only_one_rank_has_noticed():
    job = Script()
    job.send(1, farewell=ExitInfo("stopped", job.now_ns, signal=signal.SIGINT))
    assert (job.after(2), job.verdict.state) == ([], "stopped")


@pytest.mark.parametrize(
    ("number", "state", "findings"),
    [(signal.SIGTERM, "stopped", []), (signal.SIGKILL, "failed", [("rank_lost", (0,))])],
)
def test_the_last_rank_that_runs_can_be_stopped_or_lost(number, state, findings):
    job = Script(2)
    job.exit(1, 0)
    job.exit(0, -number)
    assert (job.after(2), job.verdict.state) == (findings, state)


@pytest.mark.parametrize(
    ("error", "is_victim", "later"),
    [("RuntimeError: reset", True, 0), ("OSError: broken pipe", False, 0.1), ("RuntimeError: b", False, 2)],
    ids=["its call had failed", "in another way", "much later"],
)
def test_a_rank_that_fails_after_the_first_does_not_tie_with_it(error, is_victim, later):
    job = Script()
    job.send(1, farewell=ExitInfo("failed", job.now_ns, "RuntimeError: a"))
    job.seconds += later
    if is_victim:
        job.end(0, job.start(0), FAILED)
    job.send(0, farewell=ExitInfo("failed", job.now_ns, error))
    assert job.after(2) == [("rank_lost", (1,))]


@pytest.mark.parametrize(("code", "later"), [(-signal.SIGTERM, 2), (-signal.SIGKILL, 0.1)])
def test_a_rank_that_sigterm_ends_is_lost_if_the_others_go_later_or_otherwise(code, later):
    job = Script()
    job.send(1, farewell=ExitInfo("failed", job.now_ns, "SystemExit: preempted"))
    for rank in range(4):
        job.exit(rank, -signal.SIGTERM if rank == 1 else code, after=later * (rank != 1))
    assert job.after(4) == [("rank_lost", (1,))]


def test_a_job_is_hung_if_it_stops_in_a_call_right_after_a_mismatch():
    job = Script(2)
    for rank, dtype in enumerate(["int32", "float32"]):
        job.end(rank, job.start(rank, dtypes=[dtype]))
    job.start(0)
    assert (job.after(70), job.verdict.state) == ([("mismatch", (0, 1))], "hung")


def test_a_collective_that_all_gpus_have_reached_hangs_with_no_rank_to_blame():
    job = Script(2)
    for rank in range(2):
        job.start(rank, flags=DEVICE)
    assert job.after(70) == [("hang", ())]


def test_a_rank_is_not_missed_in_a_call_that_a_lost_batch_may_have_held():
    job = waiting_for_rank_3()
    job.skip_calls(3, 1)
    job.send(3)
    assert job.after(70) == [("hang", ())]


def test_a_rank_is_not_missed_on_a_group_whose_count_had_to_make_room():
    job = Script(2)
    job.start(0)
    job.end(1, job.start(1))
    for number in range(bounded.MAX_ENTRIES):
        send_call(job, 1, 10 + number, f"group {number}", [])
    assert job.after(70) == [("hang", ())]
