"""Device timing leaves the job as it was, and gives way when it cannot work."""

import pytest

from tests.device.machine import ONE_CONNECTION
from tests.harness import Failing

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

PRELUDE = """
        import gc, itertools, os, time, torch, torch.distributed as dist, accelerator, calls, collexport
        from accelerator import RANK, tensor, until, work

        def each_call():
            "Thrice: the native kernel leaves the first to Python, and plans the second."
            for call in calls.WAITED_FOR * 3:
                call()

        def counted(calls, turns=itertools.count()):
            "Neither rank goes on before the other has seen these counts, which its next call would change."
            until(lambda: [rank.collectives for rank in collexport.status().ranks] == [calls, calls])
            report, turn = collexport.status(), next(turns)
            open(f"counted-{turn}-{RANK}", "w").close()
            until(lambda: os.path.exists(f"counted-{turn}-{1 - RANK}"))
            return report

        collexport.enable()
"""
CALLS = 27  # of `each_call`


both_ways = pytest.mark.parametrize("env", [{}, ONE_CONNECTION], ids=["timestamps", "polling"])


@pytest.mark.usefixtures("only_on_stand_in")
@both_ways
def test_the_driver_sees_no_more_waits_contexts_or_calls_with_the_gil_than_from_the_bare_job(start, env):
    source = f"""
        from collexport.probe.device.timer import timer
        from controls import counts
        accelerator.init()
        with accelerator.queued_at_once():  # a wait for the device would never end
            each_call()
        graph = accelerator.graph_of(calls.synchronous)
        graph.replay()
        if "COLLEXPORT_DISABLED" not in os.environ:
            assert [rank.timing for rank in counted({CALLS + 1}).ranks] == ["device"] * 2
        names = ["synchronisations", "contexts", "calls_with_gil"]
        accelerator.leave(**{{name: getattr(counts, name) for name in names}})
    """
    bare, monitored = (start(PRELUDE + source, env=env, **how).finish() for how in ({"disabled": 1}, {}))
    assert monitored == bare
    assert [result["contexts"] for result in monitored] == [1 << 1, 1 << 2]


def test_tensors_are_freed_when_the_bare_job_frees_them(start):
    source = """
        from torch.multiprocessing.reductions import StorageWeakRef
        gc.disable()
        accelerator.init()
        each_call()
        torch.cuda.synchronize()
        freed = []
        with accelerator.queued_at_once():  # so that the backend's watchdog frees nothing meanwhile
            for is_async, is_waited_for in [(False, False), (True, False), (True, True)] * 3:
                memory = StorageWeakRef((data := tensor()).untyped_storage())
                handle = dist.all_reduce(data, async_op=is_async)
                is_waited_for and handle.wait()
                del data, handle
                freed.append(memory.expired())
        accelerator.leave(freed=freed)
        dist.destroy_process_group()
    """
    bare, monitored = (start(PRELUDE + source, **how).finish() for how in ({"disabled": 1}, {}))
    assert monitored == bare
    assert True in bare[0]["freed"]


@pytest.mark.usefixtures("only_on_stand_in")
@both_ways
def test_a_thread_that_has_set_no_device_gets_no_context(start, env):
    source = """
        import threading
        from controls import counts
        accelerator.init()
        data = tensor()
        for _ in range(3):
            thread = threading.Thread(target=lambda: dist.all_reduce(data, async_op=True).wait())
            thread.start(), thread.join()
        counted(3)
        assert counts.contexts == 1 << accelerator.DEVICE.index
    """
    start(PRELUDE + source, env=env).finish()


@pytest.mark.parametrize(
    ("timing", "env", "calls"), [("auto", {}, 1), ("auto", ONE_CONNECTION, 1), ("device", {}, 3)]
)
def test_no_capture_is_spoilt_and_only_timing_on_the_device_adds_nodes(start, timing, env, calls):
    """A replay counts as `calls` calls."""
    source = f"""
        from collexport.probe.device.timer import DeviceTimer
        DeviceTimer.is_watched = property(lambda timer: True, lambda timer, value: None)  # as on a suspect

        def step():
            calls.synchronous(), calls.on_a_side_stream(), calls.asynchronous()
            time.sleep(0.1)  # in which earlier events are queried

        accelerator.init()
        step()
        for _ in range(3):
            work(0.1)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                calls.synchronous()  # torch.cuda.graph would wait for the device first
                graph.capture_begin()
                step()
                graph.capture_end()
                graph.replay(), graph.replay()
            torch.cuda.synchronize()
        nodes = None if accelerator.IS_REAL else accelerator.controls.counts.event_nodes
        accelerator.leave(report=counted({3 + 3 * (1 + 2 * calls)}).to_dict(), nodes=nodes)
    """
    job = start(PRELUDE + source, timing=timing, env=env)
    for result in job.finish():
        ranks = result["report"]["ranks"]
        assert [(rank["timing"], rank["dropped"]) for rank in ranks] == [("device", 0)] * 2
        assert result["nodes"] in (None, 3 * 8 * (timing == "device"))
    assert job.said() == []


def test_a_rank_that_is_disabled_while_it_captures_and_replays_keeps_its_counts(start):
    source = """
        accelerator.init()
        calls.synchronous()
        counted(1)
        RANK and collexport.disable()
        graph = accelerator.graph_of(lambda: [calls.synchronous(), dist.broadcast(tensor(), 0)])
        graph.replay()
        torch.cuda.synchronize()
        collexport.enable()
        numbers = []
        collexport.hooks.register_collective_start_hook(lambda status: numbers.append(status.sequence_number))
        graph.replay()
        calls.synchronous()
        until(lambda: numbers)
        accelerator.leave(numbers=numbers)
    """
    assert start(PRELUDE + source, timing="device").finish() == [{"numbers": [7]}] * 2


@pytest.mark.usefixtures("only_on_stand_in")
def test_the_pool_is_bounded_and_what_it_cannot_take_is_counted(start):
    source = """
        from collexport.probe.device.event_pool import POOL_SIZE
        accelerator.init()
        accelerator.controls.set_transfer(0)
        data = tensor()
        with accelerator.queued_at_once():
            for _ in range(POOL_SIZE):
                dist.all_reduce(data)
            assert accelerator.controls.counts.timing_records == POOL_SIZE
        until(lambda: collexport.status().ranks and collexport.status().ranks[0].dropped == POOL_SIZE)
        dist.all_reduce(data)
        until(lambda: collexport.status().ranks[0].collectives == POOL_SIZE // 2 + 1)
        assert collexport.status().ranks[0].timing == "device"
    """
    start(PRELUDE + source, ranks=1).finish()


@pytest.mark.usefixtures("only_on_stand_in")
@pytest.mark.parametrize("failure", ["fails_to_record", "fails_to_read"])
def test_a_failure_falls_back_to_the_host_and_the_report_says_so(start, failure):
    source = f"""
        accelerator.init()
        each_call()
        assert [rank.timing for rank in counted({CALLS}).ranks] == ["device"] * 2
        RANK and accelerator.controls.switch("{failure}")
        each_call()
        counted({2 * CALLS})
        each_call()
        accelerator.leave(report=counted({3 * CALLS}).to_dict())
    """
    job = start(PRELUDE + source)
    report = job.finish()[0]["report"]
    assert [(rank["timing"], rank["dropped"]) for rank in report["ranks"]] == [("device", 0), ("host", 0)]
    assert "The GPU of rank 1 is not timed (it has failed with" in report["notes"][0]
    assert job.log.count("device timing has failed") == 1


@pytest.mark.usefixtures("only_on_stand_in")
def test_an_error_in_our_thread_switches_off_device_timing_alone(start):
    source = f"""
        from collexport.probe.device.main_stream import MainStream
        accelerator.init()
        each_call()
        counted({CALLS})
        MainStream.review = None
        until(lambda: {{rank.timing for rank in collexport.status().ranks}} == {{"host"}})
        each_call()
        assert "goes on without device timing" in counted({2 * CALLS}).notes[-1]
    """
    job = start(PRELUDE + source, kind=Failing)
    job.finish()
    assert job.log.count("expected error in device timing") == 2


@pytest.mark.usefixtures("only_on_stand_in")
def test_with_one_connection_no_event_has_a_timestamp_unless_the_user_insists(start):
    source = f"""
        accelerator.init()
        each_call()
        assert [rank.timing for rank in counted({CALLS}).ranks] == ["device"] * 2
        accelerator.leave(records=accelerator.controls.counts.timing_records)
    """
    jobs = [start(PRELUDE + source, timing=timing, env=ONE_CONNECTION) for timing in ("auto", "device")]
    polling, insisting = (job.finish()[0]["records"] for job in jobs)
    assert polling == 0
    assert insisting > 2 * CALLS


@pytest.mark.usefixtures("only_on_stand_in")
def test_timing_on_the_host_touches_no_event(start):
    source = """
        accelerator.init()
        for _ in range(3):
            calls.asynchronous()
        assert "COLLEXPORT_TIMING is host" in counted(3).notes[0]
        assert accelerator.controls.counts.timing_records == 0
    """
    start(PRELUDE + source, timing="host").finish()


@pytest.mark.usefixtures("only_on_stand_in")
@both_ways
def test_a_query_that_blocks_holds_up_neither_the_job_nor_its_reports(start, env):
    source = f"""
        from collexport.probe.device.timer import timer
        accelerator.init()
        each_call()
        counted({CALLS})
        accelerator.controls.switch("blocks_our_queries")
        each_call()
        until(lambda: timer.describe().is_stalled)
        before = collexport.status()
        until(lambda: collexport.status().generated_at > before.generated_at)
        accelerator.controls.switch("blocks_our_queries", False)
        assert [rank.dropped for rank in counted({2 * CALLS}).ranks] == [0, 0]
    """
    start(PRELUDE + source, env=env).finish()


@pytest.mark.usefixtures("only_on_stand_in")
@pytest.mark.whole_exit
@both_ways
def test_a_job_can_fork_begin_again_and_exit_with_a_device_that_never_finishes(start, env):
    source = f"""
        import atexit

        def leave(code):
            "The old backend's destructor aborts in a fork, and waits for the device, in a bare job too."
            if accelerator.is_nccl2():
                raise SystemExit(code)
            atexit._run_exitfuncs()
            os._exit(code)

        for port in ("first", "second"):
            accelerator.init(init_method=f"file://{{os.getcwd()}}/{{port}}")
            each_call()
            if (child := os.fork()) == 0:
                leave(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            assert counted({CALLS}).ranks[0].timing == "device"
            if port == "first":
                torch.cuda.synchronize()
                dist.destroy_process_group()
        work(3600)
        each_call()
        # Once Python has ended, a destructor of torch would wait for the device.
        (libc := __import__("ctypes").CDLL(None)).__cxa_atexit(libc._exit, 3, None)
        leave(3)
    """
    assert start(PRELUDE + source, env=env).wait() == [3, 3]
