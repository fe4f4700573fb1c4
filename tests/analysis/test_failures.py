"""Tests hangs, mismatches and lost ranks with timings that real processes cannot be made to repeat."""

import signal
from collections import Counter
from datetime import datetime, timezone

from collexport.analysis.failures.detector import FailureDetector
from collexport.analysis.inputs import Tick
from collexport.protocol.events import (
    BLOCKING,
    END,
    FAILED,
    NO_PEER,
    POINT_TO_POINT,
    SECOND_NS,
    START,
    UNTIMED,
    Batch,
    CallMetadata,
    Device,
    Event,
    ExitInfo,
    Group,
    Operation,
    RankIdentity,
    Stack,
)
from tests.simulation.probes import job_info

NOW = datetime(2026, 1, 1, 12, tzinfo=timezone.utc)


class Script:
    """Gives the detector one event at a time. A wait is a hang after 60 s."""

    def __init__(self, size=4, present=None):
        self.job = job_info(size)
        self.detector = FailureDetector(self.job)
        self.seconds = 1000.0
        self._counts = Counter()
        for rank in present or range(size):
            self.send(rank)

    @property
    def now_ns(self):
        return int(self.seconds * SECOND_NS)

    def send(self, rank, *events, again=False, **fields):
        source = RankIdentity(rank, str(rank), "node", "host", rank, "", "python")
        columns = list(zip(*events, strict=True)) or [() for _ in Event._fields]
        self._counts[rank] += 0 if again else len(events)
        position = self._counts[rank] - len(events)
        self.detector.add(
            Batch(
                job=self.job,
                source=source,
                until_ns=self.now_ns,
                position=position,
                columns=columns,
                **fields,
            ),
            0,
        )

    def start(
        self, rank, operation=Operation.ALLREDUCE, ranks=None, peer=NO_PEER, flags=BLOCKING, nbytes=4, **own
    ):
        is_message = operation in POINT_TO_POINT
        channel = (rank, ranks, peer, is_message and operation)
        sequence, self._counts[channel] = self._counts[channel], self._counts[channel] + 1
        call = self._counts[rank]
        event = Event(
            START, self.now_ns, flags, -1, call, operation, 0, call, nbytes, peer, 0, sequence, 0, 0, 0
        )
        description = CallMetadata(call, **{"op_type": operation.name, "thread": "MainThread", **own})
        self.send(rank, event, groups=[Group(0, str(ranks), "other", ranks)], descriptions=[description])
        return event

    def skip_calls(self, rank, count):
        self._counts[rank] += 2 * count
        self._counts[rank, None, NO_PEER, False] += count

    def end(self, rank, event, flags=0):
        self.send(rank, event._replace(phase=END, time_ns=self.now_ns, flags=flags))

    def send_stack(self, rank, activity=None, line=1, shows=None, **fields):
        where = f"train.py:{line} in f"
        stack = Stack("MainThread", [where], where, activity, in_torch_wait=False)
        self.send(rank, stack=stack._replace(**shows or {}), **fields)

    def step(self, **own):
        for rank in range(self.job.world_size):
            self.end(rank, self.start(rank, **own))

    def exit(self, rank, code, after=0.0, got_sigterm=None):
        self.detector.add_exit(rank, self.now_ns + int(after * SECOND_NS), code, got_sigterm)

    def after(self, seconds, **facts):
        self.seconds += seconds
        self.verdict = self.detector.verdict(Tick(self.now_ns, NOW, 0, **facts), 60 * SECOND_NS)
        return [(finding.kind, finding.ranks) for finding in self.verdict.findings]


def waiting_for_rank_3():
    job = Script()
    for rank in range(3):
        job.start(rank)
    return job


def test_a_host_is_not_called_blocked_while_its_gpu_has_work_even_if_we_have_only_just_looked():
    job = waiting_for_rank_3()
    job.after(60)
    device = Device("cuda", 0, None, is_followed=True, busy_since_ns=job.now_ns)
    for _ in range(2):
        job.send_stack(3, device=device)
        job.after(0.5)
    assert [(finding.ranks, finding.cause) for finding in job.verdict.findings] == [((3,), "compute")]


def test_preemption_of_several_nodes_is_a_stop_though_those_elsewhere_only_vanish():
    job = Script(6)
    for rank, code, after in [(0, -signal.SIGTERM, 0), (1, -signal.SIGTERM, 0.01)]:
        job.exit(rank, code, after)
    assert job.after(0.7) == []
    for rank in range(2, 6):
        job.exit(rank, None, after=0.03 * rank)
    assert (job.after(2), job.verdict.state) == ([], "stopped")


def test_a_call_that_is_given_up_at_exit_does_not_make_a_victim_the_lost_rank():
    job = Script(2)
    first, second = job.start(0), job.start(0)
    job.end(0, first, FAILED)
    job.end(0, second, UNTIMED)
    job.send(0, farewell=ExitInfo("failed", job.now_ns, "RuntimeError: connection reset"))
    job.exit(1, None, after=0.1)
    assert job.after(2) == [("rank_lost", (1,))]


def test_what_follows_a_long_checkpoint_gets_the_usual_time():
    job = waiting_for_rank_3()
    for activity in ["checkpoint"] * 200 + [None] * 58:
        job.send_stack(3, activity)
        assert job.after(1) == []
    assert job.after(3) == [("hang", (3,))]


def test_blamed_ranks_that_take_turns_give_one_finding():
    job, ids = Script(3), set()
    job.start(0)
    job.after(70)
    for sender, receiver in [(1, 2), (2, 1)] * 2:
        receive = job.start(receiver, Operation.RECV, peer=sender)
        assert job.after(5) == [("hang", (sender,))]
        ids.add(job.verdict.findings[0].id)
        job.end(sender, job.start(sender, Operation.SEND, peer=receiver))
        job.end(receiver, receive)
    assert len(ids) == 1


def test_a_death_during_a_hang_is_reported_beside_it():
    job = waiting_for_rank_3()
    assert job.after(70) == [("hang", (3,))]
    job.send(3, farewell=ExitInfo("failed", job.now_ns, "OSError: disk full"))
    assert job.after(2) == [("rank_lost", (3,)), ("hang", (3,))]


def test_a_waiting_rank_that_a_watchdog_aborts_is_not_lost():
    job = waiting_for_rank_3()
    job.after(70)
    job.exit(1, -signal.SIGABRT)
    assert job.after(2) == [("hang", (3,))]


def test_a_waiting_rank_that_is_killed_is_lost():
    job = waiting_for_rank_3()
    job.after(70)
    job.exit(1, -signal.SIGKILL)
    assert job.after(2) == [("rank_lost", (1,)), ("hang", (3,))]


def test_another_threads_heartbeat_does_not_hide_a_hang():
    job = waiting_for_rank_3()
    for _ in range(70):
        for rank in range(4):
            job.end(rank, job.start(rank, ranks=(0, 1, 2, 3), thread="heartbeat"))
        job.send_stack(3)
        found = job.after(1)
    assert found == [("hang", (3,))]
    assert job.verdict.findings[0].where == "train.py:1 in f"


def test_a_deadlock_is_found_beside_a_rank_that_is_meant_to_be_waited_for():
    job = Script()
    job.start(0, Operation.SEND, peer=1)
    job.start(1, Operation.SEND, peer=0)
    job.start(2)
    job.send(3, expects_wait=True)
    assert job.after(70) == [("hang", (0, 1))]


def test_ranks_that_come_late_turn_the_vote_on_a_mismatch():
    job = Script()
    job.start(0, dtypes=["int32"])
    job.start(1, dtypes=["float32"])
    assert job.after(3) == [("mismatch", (0, 1))]
    first = job.verdict.findings[0].id
    job.start(2, dtypes=["float32"])
    assert (job.after(1), job.verdict.findings[0].id) == ([("mismatch", (0,))], first)


def test_an_exit_code_that_comes_after_the_verdict_corrects_it():
    job = waiting_for_rank_3()
    job.send(3, farewell=ExitInfo("finished", job.now_ns))
    assert job.after(5) == [("rank_lost", (3,))]
    (before,) = job.verdict.findings
    job.exit(3, 7)
    job.after(0.25)
    (after,) = job.verdict.findings
    assert ("left the job" in before.summary, after.id) == (True, before.id)
    assert after.summary == "rank 3 (node) exited with code 7"
    assert "this rank's own output" in before.remedy  # which is the one that the log keeps
