"""Device timing leaves the job as it was, and gives way when it cannot work."""

import pytest

from tests.harness import Failing

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

PRELUDE = """
        import gc, itertools, os, time, torch, torch.distributed as dist, accelerator, calls, collexport
        from accelerator import RANK, tensor, work

        def until(condition):
            while not condition():
                time.sleep(0.01)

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
CALLS = 24  # of `each_call`


@pytest.mark.usefixtures("only_simulated")
def test_nothing_synchronises_and_nothing_is_kept(start):
    source = f"""
        from torch.multiprocessing.reductions import StorageWeakRef
        gc.disable()
        accelerator.init()
        with accelerator.queued_at_once():  # a wait for the device would never end
            each_call()
            for is_async in [False, True] * 3:
                memory = StorageWeakRef((data := tensor()).untyped_storage())
                dist.all_reduce(data, async_op=is_async)
                del data
                assert memory.expired(), "a tensor is kept"
                assert not accelerator.native.books()["works"], "a Work is kept"
        accelerator.leave(books=accelerator.native.books(), report=counted({CALLS + 6}).to_dict())
        dist.destroy_process_group()
        assert not accelerator.native.books()["synchronisations"]
    """
    for result in start(PRELUDE + source).finish():
        assert result["books"]["timing_records"] > 2 * CALLS
        assert result["books"]["streams_on_tensors"] == 0
        assert [rank["timing"] for rank in result["report"]["ranks"]] == ["device"] * 2


@pytest.mark.usefixtures("only_simulated")
def test_no_other_device_gets_a_context(start):
    source = """
        accelerator.init(set_device=False)
        for _ in range(3):
            calls.synchronous()
        counted(3)
        assert accelerator.native.books()["contexts"] == 1 << accelerator.DEVICE.index
    """
    start(PRELUDE + source).finish()


def test_nothing_is_recorded_while_a_graph_is_captured(start):
    source = """
        from contextlib import nullcontext
        accelerator.init()
        data = tensor()
        for context in [nullcontext] * 3 + [accelerator.capturing] * 2 + [nullcontext]:
            work(0.1)
            with context():
                before = accelerator.timing_records()
                dist.all_reduce(data)
                dist.all_reduce(data, async_op=True).wait()
                time.sleep(0.1)  # in which earlier events are looked at
                assert context is nullcontext or accelerator.timing_records() == before
        accelerator.leave(report=counted(8).to_dict())
        from collexport.probe.device.timer import timer
        assert timer.describe().has_graphs
    """
    for result in start(PRELUDE + source).finish():
        assert [(rank["timing"], rank["dropped"]) for rank in result["report"]["ranks"]] == [
            ("device", 0)
        ] * 2


@pytest.mark.usefixtures("only_simulated")
def test_the_pool_is_bounded_and_what_it_cannot_take_is_counted(start):
    source = """
        from collexport.probe.device.marks import POOL_SIZE
        accelerator.init()
        accelerator.native.set_transfer(0)
        data = tensor()
        with accelerator.queued_at_once():
            for _ in range(POOL_SIZE):
                dist.all_reduce(data)
            assert accelerator.native.books()["events"] == POOL_SIZE
        until(lambda: collexport.status().ranks and collexport.status().ranks[0].dropped == POOL_SIZE)
        dist.all_reduce(data)
        until(lambda: collexport.status().ranks[0].collectives == POOL_SIZE // 2 + 1)
        assert collexport.status().ranks[0].timing == "device"
    """
    start(PRELUDE + source, ranks=1).finish()


@pytest.mark.usefixtures("only_simulated")
@pytest.mark.parametrize("failure", ["fail_to_record", "fail_to_read"])
def test_a_failure_falls_back_to_the_host_and_the_report_says_so(start, failure):
    source = f"""
        accelerator.init()
        each_call()
        assert [rank.timing for rank in counted({CALLS}).ranks] == ["device"] * 2
        RANK and accelerator.native.{failure}()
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


@pytest.mark.usefixtures("only_simulated")
def test_an_error_in_our_thread_switches_off_device_timing_alone(start):
    source = f"""
        from collexport.probe.device.reader import Reader
        accelerator.init()
        each_call()
        counted({CALLS})
        Reader.reached = None
        until(lambda: {{rank.timing for rank in collexport.status().ranks}} == {{"host"}})
        each_call()
        assert "goes on without device timing" in counted({2 * CALLS}).notes[-1]
    """
    job = start(PRELUDE + source, kind=Failing)
    job.finish()
    assert job.log.count("expected error in device timing") == 2


@pytest.mark.usefixtures("only_simulated")
def test_with_one_queue_no_event_takes_the_time_unless_the_user_insists(start):
    source = f"""
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        accelerator.init()
        each_call()
        accelerator.leave(report=counted({CALLS}).to_dict(), records=accelerator.timing_records())
    """
    safe, insisting = (start(PRELUDE + source, timing=timing).finish()[0] for timing in ("auto", "device"))
    assert (safe["records"], safe["report"]["ranks"][0]["timing"]) == (0, "host")
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in safe["report"]["notes"][0]
    assert insisting["records"] > 2 * CALLS
    assert insisting["report"]["ranks"][0]["timing"] == "device"


@pytest.mark.usefixtures("only_simulated")
def test_timing_on_the_host_touches_no_event(start):
    source = """
        accelerator.init()
        for _ in range(3):
            calls.asynchronous()
        assert "COLLEXPORT_TIMING is host" in counted(3).notes[0]
        assert accelerator.native.books()["events"] == 0
    """
    start(PRELUDE + source, timing="host").finish()


@pytest.mark.usefixtures("only_simulated")
@pytest.mark.whole_exit
def test_a_job_can_fork_begin_again_and_exit_with_a_device_that_never_finishes(start):
    source = f"""
        for port in ("first", "second"):
            accelerator.init(init_method=f"file://{{os.getcwd()}}/{{port}}")
            each_call()
            if (child := os.fork()) == 0:
                raise SystemExit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            assert counted({CALLS}).ranks[0].timing == "device"
            if port == "first":
                torch.accelerator.synchronize()
                dist.destroy_process_group()
        work(3600)
        each_call()
        raise SystemExit(3)
    """
    assert start(PRELUDE + source).wait() == [3, 3]
