"""collexport.hooks on real ranks. The jobs make the assertions."""

import pytest

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

PRELUDE = """
        import dataclasses, gc, os, threading, time, torch, torch.distributed as dist, collexport
        from collexport import hooks

        def until(condition):
            while not condition():
                time.sleep(0.01)
"""
END = "\n        dist.destroy_process_group()\n"


def test_the_group_hook_gets_each_group_of_this_rank_once(start):
    source = """
        from torch.distributed import init_process_group, new_group
        from torch.distributed.device_mesh import init_device_mesh
        seen = []
        handle = hooks.register_process_group_hook(
            lambda pg, name: seen.append((pg, name, dist.get_process_group_ranks(pg)))
        )

        def check(*groups):
            members = [group for group in groups if isinstance(group, dist.ProcessGroup)]
            assert seen == [(g, g.group_name, dist.get_process_group_ranks(g)) for g in members], seen
            assert all(found[0] is group for found, group in zip(seen, members))
            seen.clear()

        # With plain "gloo", torch 2.13 splits the backend once for each device type, and may hang in that.
        init_process_group("cpu:gloo")
        check(dist.group.WORLD)
        check(new_group([1, 2]))
        check(new_group([0, 3]))
        # Every rank makes one, or torch's names for later groups differ between ranks, and it hangs.
        check(new_group([1, 2] if dist.get_rank() in (1, 2) else [0, 3], use_local_synchronization=True))
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        check(mesh.get_group("dp"), mesh.get_group("tp"))

        if torch.__version__ >= "2.13":  # Before that, split_group needs CUDA.
            # split_group wants an accelerator, but gloo can split: show it one.
            dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
            torch.accelerator.is_available = lambda: True
            torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cpu")
            options = dist.group.WORLD._get_backend(torch.device("cpu")).options
            split = dist.split_group(split_ranks=[[0, 1], [2, 3]], pg_options=options)
            assert len(seen) == 1
            check(split)
            dist.group.WORLD.bound_device_id = None

        handle.remove()
        handle.remove()
        new_group([0, 1, 2, 3])
        check()
    """
    start(PRELUDE + source + END).finish()


def test_each_call_gives_one_start_and_one_end_and_nothing_else_is_started(start):
    source = """
        from any_torch import reduce_scatter_single
        def sockets():
            fds = os.listdir("/proc/self/fd")
            return sum("socket:" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in fds)

        dist.init_process_group("gloo")
        rank, events, threads, before = dist.get_rank(), [], set(), sockets()
        def note(kind, status):
            events.append((kind, status))
            threads.add(threading.get_ident())
        hooks.register_collective_start_hook(lambda status: note("start", status))
        hooks.register_collective_end_hook(lambda status: note("end", status))

        gc.disable()
        began, counts = time.monotonic(), tuple(stats["collections"] for stats in gc.get_stats())
        dist.all_gather([torch.ones(2, 3) for _ in range(2)], torch.ones(2, 3))
        dist.all_reduce(torch.ones(4, dtype=torch.int64), dist.ReduceOp.MAX, async_op=True).wait()
        dist.broadcast(torch.ones(1), 1)
        reduce_scatter_single(torch.ones(1), torch.ones(2))
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1))
        try:
            dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND, async_op=True).wait()
        except RuntimeError:
            pass
        until(lambda: len(events) == 12)

        assert [kind for kind, _ in events] == ["start", "end"] * 6
        starts, ends = [status for _, status in events[::2]], [status for _, status in events[1::2]]
        message = "RECVANYSOURCE" if rank else "SEND"
        names = ["ALLGATHER", "ALLREDUCE", "BROADCAST", "_REDUCE_SCATTER_BASE", message, "ALLREDUCE"]
        assert [status.operation for status in starts] == [status.operation for status in ends] == names
        assert [status.sequence_number for status in starts] == [0, 1, 2, 3, 0, 4]
        for start, end in zip(starts, ends):
            assert (start.pg_name, start.backend) == (dist.group.WORLD.group_name, "gloo")
            assert (start.sequence_number, start.fingerprint) == (end.sequence_number, end.fingerprint)
            assert began <= start.timestamp <= end.timestamp <= time.monotonic()
            assert start.duration is None
            assert abs(end.duration / 1000 - (end.timestamp - start.timestamp)) < 1e-6
            assert (start.drop_count, start.gc_counts, start.fingerprint.gc_counts) == (0, counts, counts)
            assert start.fingerprint.call_site.startswith("job.py:")
            assert start.fingerprint.thread == "MainThread"
        assert [bool(status.error) for status in ends] == [False] * 5 + [True] and "BAND" in ends[5].error
        found = starts[1].fingerprint
        assert (found.dtypes, found.shapes) == (("int64",), ((4,),))
        assert (found.reduce_op, found.device_type) == ("MAX" if torch.__version__ >= "2.10" else None, "cpu")
        assert starts[2].fingerprint.root == 1
        assert dataclasses.replace(found, thread="other", call_site=None, gc_counts=(), timestamp=0) == found
        assert len(threads) == 1 and threading.get_ident() not in threads
        assert sockets() == before and threading.active_count() == 2
        dist.barrier()  # a peer that left would take one of those sockets with it
    """
    job = start(PRELUDE + source + END, ranks=2)
    job.finish()
    assert (job.pids(), job.said()) == ([], [])


def test_a_blocked_hook_drops_and_counts_exactly_and_does_not_blind_the_monitor(start):
    source = """
        collexport.enable()
        dist.init_process_group("gloo")
        gate, statuses = threading.Event(), []
        def hook(status):
            gate.wait()
            statuses.append(status)
        hooks.register_collective_start_hook(hook)
        hooks.register_collective_end_hook(hook)
        for _ in range(600):
            dist.all_reduce(torch.ones(1))
        until(lambda: [(info.collectives, info.dropped) for info in collexport.status().ranks] == [(600, 0)])
        gate.set()
        until(lambda: statuses and len(statuses) + statuses[-1].drop_count >= 1200)
        assert len(statuses) in (512, 513) and len(statuses) + statuses[-1].drop_count == 1200
        assert all(status.drop_count > 0 for status in statuses[1:])
    """
    start(PRELUDE + source + END, ranks=1).finish()


def test_a_hook_that_raises_is_logged_once_and_the_rest_is_delivered_before_exit(start):
    source = """
        hooks.register_process_group_hook(lambda pg, name: 1 / 0)
        hooks.register_collective_end_hook(lambda status: [][0])
        hooks.register_collective_end_hook(lambda status: print("removed")).remove()
        hooks.register_collective_end_hook(lambda status: (time.sleep(0.01), print("ended")))
        dist.init_process_group("gloo")
        dist.new_group([0])
        for _ in range(5):
            dist.barrier()
    """
    job = start(PRELUDE + source + END, ranks=1)
    job.finish()
    assert [job.log.count(word) for word in ("ZeroDivisionError", "IndexError", "removed", "ended")] == [
        1,
        1,
        0,
        5,
    ]


def test_a_send_that_nobody_waits_for_ends_with_no_duration(start):
    source = """
        dist.init_process_group("gloo")
        ends = []
        hooks.register_collective_end_hook(ends.append)
        work = dist.isend(torch.ones(1), 1) if dist.get_rank() == 0 else dist.recv(torch.ones(1), 0)
        dist.barrier()
        del work
        until(lambda: len(ends) == 2)
        untimed = [status.operation for status in ends if status.duration is None]
        assert untimed == ["SEND"] * (dist.get_rank() == 0)
    """
    start(PRELUDE + source + END, ranks=2).finish()
