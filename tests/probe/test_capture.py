"""What the kernels record, on real ranks. The jobs make the assertions."""

import pytest

from tests.fork_server import TRAINING

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

PRELUDE = """
        import gc, time, torch, torch.distributed as dist, collexport, recorded
        from collexport.protocol.events import *
        collexport.enable()
        dist.init_process_group("gloo")
        rank, size = dist.get_rank(), dist.get_world_size()
"""


def test_every_operation_has_one_start_and_one_end(start):
    source = """
        import torch.distributed._functional_collectives as functional
        t, many = (lambda n=4: torch.ones(n)), (lambda: [torch.ones(4) for _ in range(size)])
        world, expected = dist.group.WORLD, []

        def check(names, result=None):
            expected.extend(names.split())
            if hasattr(result, "wait"):
                result.wait()

        for a in (False, True):
            check("ALLREDUCE", dist.all_reduce(t(), async_op=a))
            check("BROADCAST", dist.broadcast(t(), 1, async_op=a))
            check("REDUCE", dist.reduce(t(), 0, async_op=a))
            check("ALLGATHER", dist.all_gather(many(), t(), async_op=a))
            check("ALLGATHER", dist.all_gather_into_tensor(t(8), t(), async_op=a))
            check("REDUCE_SCATTER", dist.reduce_scatter(t(), many(), async_op=a))
            check("REDUCE_SCATTER", dist.reduce_scatter_tensor(t(), t(8), async_op=a))
            check("GATHER", dist.gather(t(), many() if rank == 0 else None, async_op=a))
            check("SCATTER", dist.scatter(t(), many() if rank == 0 else None, async_op=a))
            check("ALLTOALL", dist.all_to_all_single(t(), t(), async_op=a))
            check("BARRIER", dist.barrier(async_op=a))
        check("BARRIER", dist.monitored_barrier())
        check("ALLREDUCE", dist.all_reduce(t().to_sparse()))
        check("ALLGATHER ALLGATHER", dist.all_gather_object([None] * size, rank))
        with torch.inference_mode():
            check("ALLREDUCE", dist.all_reduce(t()))
        check("ALLREDUCE", functional.all_reduce(t(), "sum", world))
        check("REDUCE_SCATTER", functional.reduce_scatter_tensor(t(8), "sum", 0, world))
        for output in functional.reduce_scatter_tensor_coalesced([t(8), t(8)], "sum", [0, 0], world):
            output.wait()
        check("REDUCE_SCATTER")
        if torch.__version__ >= "2.11":  # Before that, collectives take no tensors without data.
            check("", dist.all_reduce(torch.ones(4, device="meta")))
            with torch._subclasses.FakeTensorMode():
                check("", dist.all_reduce(t()))
        for source in (0, None):
            check(*(("SEND", dist.send(t(), 1)) if rank == 0 else ("RECV", dist.recv(t(), source))))
        messages = [dist.P2POp(dist.isend, t(), 1 - rank), dist.P2POp(dist.irecv, t(), 1 - rank)]
        check("SEND RECV", [work.wait() for work in dist.batch_isend_irecv(messages)])

        calls = recorded.calls()
        assert [recorded.name(start) for start, _ in calls] == expected
        assert all(start.time_ns <= end.time_ns for start, end in calls)
        assert not any(end.flags & (UNTIMED | FAILED) for _, end in calls)
        collectives = [start for start, _ in calls if start.operation not in POINT_TO_POINT]
        assert [start.sequence for start in collectives] == list(range(len(collectives)))
        assert [start.nbytes for start in collectives[:11]] == [16, 16, 16, 16, 16, 32, 32, 16, 16, 16, 0]
        assert [(end.peer, end.sequence) for _, end in calls[-4:-2]] == [(1 - rank, 0), (1 - rank, 1)]
    """
    start(PRELUDE + source, ranks=2, preload=TRAINING).finish()


def test_times_and_gc_counts_are_those_of_the_event(start):
    source = """
        def counts():
            return tuple(stats["collections"] for stats in gc.get_stats())

        gc.disable()
        seen, tensor = [], torch.ones(4)
        for step in range(30):
            gc.collect(step % 2 if step != 20 else 2)
            before = time.monotonic_ns()
            dist.reduce_scatter_tensor(torch.ones(2), tensor) if step % 3 else dist.all_reduce(tensor)
            seen.append((before, time.monotonic_ns(), counts()))

        # An asynchronous call ends when it ends, not when somebody waits for it.
        work = dist.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        completed = time.monotonic_ns()
        while not any(event.phase == END and event.sequence == 30 for event in recorded.events):
            time.sleep(0.01)
        work.wait()

        *calls, _ = recorded.calls()
        for (before, after, expected), (start, end) in zip(seen, calls, strict=True):
            assert before <= start.time_ns <= end.time_ns <= after
            assert (start.gc0, start.gc1, start.gc2) == (end.gc0, end.gc1, end.gc2) == expected
        assert recorded.events[-1].phase == WAIT and recorded.events[-1].time_ns > completed
    """
    start(PRELUDE + source, ranks=2).finish()


def test_an_error_reaches_the_caller_unchanged_and_ends_the_call(start):
    source = """
        def errors():
            for attempt in (
                lambda: dist.all_gather_into_tensor(torch.ones(3), torch.ones(4)),
                lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND),
            ):
                try:
                    attempt()
                except Exception as error:
                    yield type(error), str(error)

        monitored = list(errors())
        assert [bool(end.flags & FAILED) for _, end in recorded.calls()] == [True, True]
        print("errors:", monitored)
        dist.destroy_process_group()
    """
    bare = PRELUDE.replace("collexport.enable()", "") + source.replace("assert [bool", "# ")
    jobs = [start(PRELUDE + source, ranks=1), start(bare, ranks=1)]
    for job in jobs:
        job.finish()
    monitored, unmonitored = ([line for line in job.log.splitlines() if "errors:" in line] for job in jobs)
    assert monitored == unmonitored != []


def test_a_full_queue_drops_and_counts(start):
    source = """
        for _ in range(500):
            dist.all_reduce(torch.ones(1))
        def accounted():
            return len(recorded.events) + sum(info.dropped for info in collexport.status().ranks)
        while accounted() < 1000:
            time.sleep(0.1)
        assert accounted() == 1000 and len(recorded.events) < 1000
        assert collexport.status().state == "unknown"
    """
    start(PRELUDE + source, ranks=1, queue_size=8).finish()


def test_each_backend_of_a_group_has_a_count_of_its_own(start):
    source = """
        import torch.distributed as dist
        import torch.testing._internal.distributed.fake_pg
        from collexport.probe.capture.process_groups import GroupRegistry

        dist.init_process_group("gloo")
        groups = GroupRegistry(1)
        for backend, count in [("gloo", 1), ("cpu:gloo,cuda:fake", 2)]:
            group = dist.new_group(backend=backend)
            assert len({groups.counter(group, on_host).describe().key for on_host in (True, False)}) == count
        dist.destroy_process_group()
    """
    start(source, ranks=1).finish()
