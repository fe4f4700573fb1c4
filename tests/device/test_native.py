"""The native kernel on a device: the change-over with calls in the queue, and calls that run no Python."""

import pytest

from tests.device.test_harmless import both_ways

pytestmark = [pytest.mark.job, pytest.mark.parallel]


@pytest.mark.usefixtures("only_on_stand_in")
@both_ways
def test_calls_that_are_queued_at_the_change_over_keep_their_events_and_their_order(start, env):
    source = """
        import os, torch.distributed as dist, accelerator, calls, collexport, recorded
        from accelerator import until
        from collexport.probe.capture.install import kernels
        from collexport.probe.device.timer import timer
        from collexport.protocol.events import DEVICE, POLLED, UNTIMED

        def meet(word):
            "A barrier would be another call."
            open(f"{word}-{accelerator.RANK}", "w").close()
            until(lambda: os.path.exists(f"{word}-{1 - accelerator.RANK}"))

        def each_call():
            for call in calls.WAITED_FOR:
                call()

        collexport.enable(capture="python")
        accelerator.init()
        accelerator.controls.set_transfer(0.002)
        ends = []
        collexport.hooks.register_collective_end_hook(ends.append)
        each_call()
        until(lambda: len(ends) == 9)
        with accelerator.queued_at_once():
            each_call()
            work = dist.all_reduce(accelerator.tensor(), async_op=True)
            until(lambda: timer.describe().behind_since_ns)
            kernels.install("auto")
            each_call()
            until(lambda: timer.is_native)
            work.wait()
            each_call(), each_call()
        until(lambda: len(ends) == 46)
        reported = lambda: collexport.status().ranks[accelerator.RANK :][:1]
        until(lambda: [(r.capture, r.collectives, r.dropped) for r in reported()] == [("native", 46, 0)])
        meet("reported")
        made = recorded.calls()
        reduced = [start.sequence for start, _ in made if recorded.name(start) == "ALLREDUCE"]
        assert (len(made), reduced) == (46, list(range(31)))
        assert all(start.flags & DEVICE and start.time_ns <= end.time_ns for start, end in made)
        # A poll that comes late leaves an end unknown.
        assert not any(end.flags & UNTIMED and not end.flags & POLLED for _, end in made[-9:-3])
        meet("checked")
    """
    start(source, capture="native", env=env).finish()


def test_messages_and_new_shapes_run_no_python_in_the_dispatcher(start):
    source = """
        import gc, sys, torch, torch.distributed as dist, accelerator, calls, collexport
        from collexport.probe.device import main_stream
        main_stream.REVIEW_NS = 10**18

        def note(frame, event, argument):
            if "/collexport/probe/capture/" in frame.f_code.co_filename:
                ran.add(frame.f_code.co_name)

        collexport.enable()
        accelerator.init()
        gc.disable()
        for step in range(20):  # the interpreter needs a few to settle on its instructions
            ran = set()
            sys.setprofile(note)
            dist.all_reduce(accelerator.tensor()[: 1 + step])
            calls.message(), calls.batched(), calls.asynchronous()
            sys.setprofile(None)
        assert not ran & {"kernel", "planner"}, ran
        accelerator.until(lambda: 100 in [rank.collectives for rank in collexport.status().ranks])
        dist.barrier(dist.new_group(backend="gloo"))
    """
    start(source, capture="native").finish()


def test_messages_that_are_coalesced_out_of_our_sight_are_unharmed(start):
    """The older backend returns no Work for them."""
    source = """
        import torch, torch.distributed as dist, accelerator, collexport
        start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing
        collexport.enable()
        accelerator.init()
        world, other = dist.group.WORLD, 1 - accelerator.RANK
        for _ in range(5):
            start(world, accelerator.DEVICE)
            works = [call([accelerator.tensor()], other, 0) for call in (world.send, world.recv)]
            for work in filter(None, [*works, end(world, accelerator.DEVICE)]):
                work.wait()
        accelerator.until(lambda: 10 in [rank.collectives for rank in collexport.status().ranks])
        dist.barrier(dist.new_group(backend="gloo"))
    """
    start(source, capture="native").finish()
