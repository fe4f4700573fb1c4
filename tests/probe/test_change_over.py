"""Ranks change from Python capture to the native one while the job runs."""

import sys

import pytest

from tests.harness import ROOT, free_port, get, wait_for

pytestmark = [pytest.mark.job, pytest.mark.parallel]


@pytest.mark.whole_exit
@pytest.mark.parametrize("meanwhile", ["calls", "forks", "exits"])
def test_no_event_is_lost_or_counted_twice_and_the_process_is_unharmed(start, serve, native_cache, meanwhile):
    address = f"127.0.0.1:{free_port()}"
    serve(sys.executable, "-m", "collexport", "serve", env={"COLLEXPORT_LISTEN": address})
    wait_for(lambda: get(f"http://{address}/healthz"), "the hub")
    script, env = ROOT / "tests" / "jobs" / "changing_over.py", {"XDG_CACHE_HOME": str(native_cache)}
    start(script, meanwhile, 8, ranks=1, capture="auto", hub=f"http://{address}", env=env).finish()


def test_calls_in_flight_hooks_and_tags_go_on_across_it(start, native_cache):
    source = """
        import time, torch, torch.distributed as dist, collexport, recorded
        import torch.distributed._functional_collectives as functional
        from collexport.native import builds
        from collexport.probe.capture.install import kernels
        from collexport.protocol.events import UNTIMED
        library, builds.find = builds.find(), lambda: None
        kernels.follow_build = lambda: None
        collexport.enable()
        dist.init_process_group("gloo")
        rank, ends = dist.get_rank(), []
        collexport.hooks.register_collective_end_hook(ends.append)

        def issue():
            message = (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank, tag=7)
            return message, functional.reduce_scatter_tensor(torch.ones(2), "sum", 0, dist.group.WORLD)

        in_flight = [issue()]
        rank and kernels.change_over(library)
        in_flight.append(issue())
        kernels.change_over(library)
        in_flight.append(issue())
        for message, reduced in in_flight:
            message.wait(), reduced.wait()
        while len(ends) < 6:
            time.sleep(0.01)
        calls = recorded.calls()
        numbers = [(start.tag, start.sequence) for start, _ in calls]
        assert numbers == [(tag, n) for n in range(3) for tag in (7, 0)]
        assert not any(end.flags & UNTIMED for _, end in calls)
        assert [status.sequence_number for status in ends] == [0, 0, 1, 1, 2, 2]
        dist.barrier()
    """
    start(source, ranks=2, capture="auto", env={"XDG_CACHE_HOME": str(native_cache)}).finish()
