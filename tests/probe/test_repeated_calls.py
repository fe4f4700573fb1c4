"""The native kernel remembers calls, and runs without the GIL. It must record what the Python one does."""

import pytest

from tests.probe.test_capture import PRELUDE

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

DESCRIBED = """
        from collexport.probe.capture.state import capture_state
        descriptions = capture_state.metadata_cache
        def described(calls):
            return [descriptions.lookup({start.description})[0] for start, _ in calls]
"""


def test_calls_that_differ_in_one_thing_are_told_apart_also_when_they_repeat(start):
    source = """
        other = dist.new_group([0, 1])
        for _ in range(3):
            for shape, dtype, op, group in [
                ((4,), torch.float32, "SUM", None), ((2, 2), torch.float32, "SUM", None),
                ((4,), torch.int32, "SUM", None), ((4,), torch.float32, "MAX", None),
                ((4,), torch.float32, "SUM", other),
            ]:
                dist.all_reduce(torch.ones(shape, dtype=dtype), getattr(dist.ReduceOp, op), group)
            dist.all_reduce(torch.ones(4))
            for root in range(2):
                dist.broadcast(torch.ones(4), root)
        ids = [start.description for start, _ in recorded.calls()[1:]]
        distinct = 8 if torch.__version__ >= "2.10" else 7  # before that, torch hides the reduce operation
        assert len(set(ids)) == distinct and ids == ids[:8] * 3
        first, *_, from_another_line = [descriptions.lookup({id})[0] for id in ids[:6]]
        assert first.site != from_another_line.site and first.shapes == from_another_line.shapes
    """
    start(PRELUDE + DESCRIBED + source, ranks=2).finish()


def test_sizes_that_may_vary_are_taken_for_each_call(start):
    source = """
        for n in range(1, 6):
            dist.all_to_all_single(torch.ones(2 * n), torch.ones(2 * n), [n, n], [n, n])
        starts = [start for start, _ in recorded.calls()]
        assert [start.nbytes for start in starts] == [8, 16, 24, 32, 40]
        assert len({start.description for start in starts}) == 1
    """
    start(PRELUDE + source, ranks=2).finish()


def test_a_repeated_call_keeps_a_description_and_its_count_among_thousands_of_new_ones(start):
    source = """
        import threading
        def new_ones():
            for n in range(2200):
                dist.all_reduce(torch.ones(1 + n))
        for round in range(2):
            dist.all_reduce(torch.ones(2, 2))
            if round == 0:
                (thread := threading.Thread(target=new_ones)).start()
                thread.join()
        calls = recorded.calls()
        assert [start.sequence for start, _ in calls] == list(range(2202))
        assert described(calls[-1:])[0].shapes == ((2, 2),)
    """
    start(PRELUDE + DESCRIBED + source, ranks=1).finish()


def test_counts_go_on_through_a_hook_and_a_break(start):
    source = """
        seen = []
        for step in range(8):
            if step == 2:
                handle = collexport.hooks.register_collective_start_hook(seen.append)
            if step == 4:
                while len(seen) < 2:
                    time.sleep(0.01)
                handle.remove()
                collexport.disable()
            if step == 6:
                collexport.enable()
            dist.all_reduce(torch.ones(1))
        assert [start.sequence for start, _ in recorded.calls()] == [0, 1, 2, 3, 6, 7]
        assert [status.sequence_number for status in seen] == [2, 3]
    """
    start(PRELUDE + source, ranks=1).finish()


def test_a_new_group_is_not_taken_for_one_that_had_its_address(start):
    source = """
        for _ in range(10):
            group = dist.new_group([0])
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)
            del group
        starts = [start for start, _ in recorded.calls() if recorded.name(start) == "ALLREDUCE"]
        assert ({start.sequence for start in starts}, len({start.group for start in starts})) == ({0}, 10)
    """
    start(PRELUDE + source, ranks=1).finish()


def test_a_work_does_all_that_the_backends_does(start):
    source = """
        from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
        for _ in range(2):
            work = dist.all_reduce(torch.ones(2), async_op=True)
            assert work.get_future().wait()[0].tolist() == [2, 2]
            assert work.wait() and work.is_completed() and work.result()[0].tolist() == [2, 2]
            with allow_inflight_collective_as_graph_input_ctx():
                work = dist.all_reduce(torch.ones(2), async_op=True)
                assert torch._C._distributed_c10d._get_work_registry_size() == 1
                work.wait()
                assert torch._C._distributed_c10d._get_work_registry_size() == 0
        dist.destroy_process_group()
    """
    start(PRELUDE + source, ranks=2).finish()


def test_a_forked_child_does_not_end_its_parents_call(start):
    source = """
        from any_torch import reduce_scatter_single
        import os
        work = reduce_scatter_single(torch.ones(1), torch.ones(1), async_op=True)
        if os.fork() == 0:
            del work
            os._exit(0)
        assert os.wait()[1] == 0
        work.wait()
        ((_, end),) = recorded.calls()
        assert not end.flags & UNTIMED
    """
    start(PRELUDE + source, ranks=1).finish()


def test_new_shapes_and_tags_are_recorded_as_they_were_passed(start):
    source = """
        exchange = dist.recv if rank else dist.send
        for n in [*range(1, 40), 1, 7]:
            dist.all_gather([torch.ones(n, 2) for _ in range(2)], torch.ones(n, 2))
            exchange(torch.ones(3), 1 - rank, tag=n)
        starts = [start for start, _ in recorded.calls()]
        shapes = [list(map(list, metadata.shapes)) for metadata in described([(s, s) for s in starts[::2]])]
        assert shapes == [[[n, 2]] * 2 for n in [*range(1, 40), 1, 7]]
        assert [start.nbytes for start in starts[::2]] == [8 * n for n in [*range(1, 40), 1, 7]]
        numbers = [(start.tag, start.sequence) for start in starts[1::2]]
        assert numbers == [*((n, 0) for n in range(1, 40)), (1, 1), (7, 1)]
    """
    start(PRELUDE + DESCRIBED + source, ranks=2).finish()


@pytest.mark.parametrize("has_hooks", [False, True])
def test_the_report_names_the_kernel_and_only_the_python_one_runs_python(start, capture, has_hooks):
    source = f"""
        import sys
        import torch.distributed._functional_collectives as functional
        def note(frame, event, argument):
            if "/collexport/probe/" in frame.f_code.co_filename:
                ran.add(frame.f_code.co_name)
        gc.disable()
        ends = []
        {has_hooks} and collexport.hooks.register_collective_end_hook(ends.append)
        while len(collexport.status().ranks) < 2:
            time.sleep(0.05)
        for n in range(1, 21):  # the interpreter needs a few to settle on its instructions
            ran = set()
            sys.setprofile(note)
            dist.all_reduce(torch.ones(n))
            dist.all_reduce(torch.ones(n, 2), async_op=True).wait()
            functional.all_reduce(torch.ones(n), "sum", dist.group.WORLD).wait()
            dist.all_to_all_single(torch.ones(2 * n), torch.ones(2 * n), [n, n], [n, n])
            (dist.recv if rank else dist.send)(torch.ones(n), 1 - rank, tag=n)
            sys.setprofile(None)
        assert bool(ran) == {capture == "python"}, ran
        assert collexport.status().ranks[0].capture == "{capture}"
        if {has_hooks}:
            while len(ends) < 100:
                time.sleep(0.05)
            assert [status.fingerprint.shapes for status in ends[::5]] == [((n,),) for n in range(1, 21)]
    """
    start(PRELUDE + source, ranks=2).finish()
