"""Ways in which a monitor can break a job. None may apply to ours."""

import os
import signal
import socket

import pytest

from tests.fork_server import COLD, TRAINING
from tests.harness import TRAIN, free_port, wait_for

pytestmark = pytest.mark.job
# For all but what concerns only the hub or the store.
on_both_kernels = pytest.mark.usefixtures("capture")

IMPORTS = """
        import gc, os, sys, threading, time, weakref, torch, torch.distributed as dist, collexport
        from pathlib import Path

        def until(condition):
            while not condition():
                time.sleep(0.02)
"""
INIT = """
        collexport.enable()
        dist.init_process_group("gloo")
        rank = dist.get_rank()
"""
LOOP = """
        stop = torch.zeros(1)
        while not stop.item():
            time.sleep(0.02)
            dist.all_reduce(stop.fill_(Path("stop").exists()))
"""
# Without this, even an unmonitored job sometimes aborts at exit.
END = "\n        dist.destroy_process_group()\n"


def assert_quiet(job):
    job.finish()
    assert job.lines() == []


@pytest.mark.parametrize("parallel", [pytest.param("ddp", marks=pytest.mark.smoke), "fsdp"])
@on_both_kernels
def test_the_losses_are_bit_for_bit_those_of_the_unmonitored_job(start, parallel):
    arguments = (TRAIN, "--parallel", parallel, "--steps", 20, "--sleep", 0)
    results = []
    for disabled in (0, 1):
        job = start(*arguments, disabled=disabled)
        job.wait()
        results.append(job.finish())
    monitored, bare = results
    assert [result["losses"] for result in monitored] == [result["losses"] for result in bare]
    assert [len(result["losses"]) for result in monitored] == [20] * 4
    assert "collexport.probe.capture.install" in monitored[0]["modules"]
    assert "collexport.probe.capture.install" not in bare[0]["modules"]


@on_both_kernels
@pytest.mark.parallel
@pytest.mark.smoke
def test_enable_loads_no_server_library_and_before_torch_not_even_torch(start):
    source = """
        import sys, threading, time
        import collexport
        collexport.enable()
        assert "torch" not in sys.modules and threading.active_count() == 1
        assert collexport.status().state == "starting"
        import torch.distributed as dist
        assert type(sys.modules["torch"].__loader__).__name__ == "SourceFileLoader"
        dist.init_process_group("gloo")
        while not collexport.status().ranks:
            time.sleep(0.05)
        heavy = ("fastapi", "starlette", "uvicorn", "pydantic", "opentelemetry", "prometheus_client")
        assert not [name for name in sys.modules if name.startswith((*heavy, "torch._dynamo"))]
    """
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert_quiet(start(source, ranks=1, env=env, preload=COLD))


@pytest.mark.parallel
def test_a_script_without_torch_distributed_starts_nothing(start):
    source = """
        collexport.enable()
        torch.ones(3).sum()
        assert threading.active_count() == 1 and not gc.callbacks
    """
    job = start(IMPORTS + source, ranks=1)
    assert_quiet(job)
    assert job.pids() == []


@pytest.mark.parametrize(("ending", "code"), [("sys.exit(7)", 7), ("raise ValueError", 1), ("pass", 0)])
@on_both_kernels
@pytest.mark.whole_exit
def test_a_job_exits_with_its_own_code(start, ending, code):
    job = start(IMPORTS + INIT + f"        dist.barrier(); {ending}", ranks=2)
    assert job.wait() == [code, code]


@pytest.mark.parametrize("peer_is_late", [False, True])
@on_both_kernels
@pytest.mark.whole_exit
def test_exit_with_collectives_in_flight(start, peer_is_late):
    source = f"""
        import atexit
        if {peer_is_late} and rank == 1:
            until(Path("finalizing").exists)
        works = [dist.all_reduce(torch.ones(200_000), async_op=True) for _ in range(30)]
    """
    # Registered before collexport's own handler, so it runs after it.
    first = """
        import atexit
        atexit.register(Path("finalizing").touch)
    """
    assert_quiet(start(IMPORTS + first + INIT + source, ranks=2))


@pytest.mark.whole_exit
def test_exit_while_a_rank_polls_the_store_and_after_its_server_has_gone(start):
    source = """
        if os.environ["RANK"] != "0":
            collexport.enable()
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 2:
            until(Path("stop").exists)
            time.sleep(1.2)  # two more polls
    """
    job = start(IMPORTS + source, ranks=3)
    job.processes[0].wait()
    assert_quiet(job)


@pytest.mark.whole_exit
def test_exit_while_the_stores_server_is_frozen(start):
    source = """
        if os.environ["RANK"] != "0":
            collexport.enable()
        dist.init_process_group("gloo")
        dist.barrier()
        print("ready")
        until(Path("stop" if dist.get_rank() == 0 else "frozen").exists)
        time.sleep(1.2)  # the next poll is now stuck
    """
    job = start(IMPORTS + source, ranks=2)
    wait_for(lambda: job.log.count("ready") == 2, "both ranks")
    job.processes[0].send_signal(signal.SIGSTOP)
    job.tell("frozen")
    assert job.processes[1].wait(60) == 0


def test_polling_the_store_does_not_get_in_the_way_of_new_group(start):
    source = """
        if os.environ["RANK"] != "0":
            collexport.enable()
        dist.init_process_group("gloo")
        for _ in range(5):
            time.sleep(0.3 * (dist.get_rank() == 0))
            dist.barrier(dist.new_group([0, 1]))
    """
    assert_quiet(start(IMPORTS + source, ranks=2))


@pytest.mark.parametrize("method", ["file", "tcp"])
@on_both_kernels
@pytest.mark.whole_exit
def test_the_default_group_can_be_destroyed_and_made_again(start, method):
    source = f"""
        collexport.enable()
        rank, runs = int(os.environ["RANK"]), set()
        for attempt in range(3):
            url = f"file://{{os.getcwd()}}/store" if "{method}" == "file" else "tcp://127.0.0.1:{free_port()}"
            dist.init_process_group("gloo", url, rank=rank, world_size=2)
            until(lambda: collexport.status().ranks_reporting == 2 and collexport.status().run_id not in runs)
            runs.add(collexport.status().run_id)
            dist.barrier()
            group = weakref.ref(dist.group.WORLD)
            dist.destroy_process_group()
            assert group() is None
            # torch itself needs all ranks to have let go of the store before the next round.
            Path(f"left-{{attempt}}-{{rank}}").touch()
            until(Path(f"left-{{attempt}}-{{1 - rank}}").exists)
    """
    assert_quiet(start(IMPORTS + source, ranks=2))


@on_both_kernels
@pytest.mark.alone  # Its ranks never sleep, so one that shares its core with another job is a real straggler.
def test_disable_and_enable_while_another_thread_is_in_collectives(start):
    source = """
        tensor, done = torch.ones(1), threading.Event()
        def reduce():
            for step in range(3000):
                work = dist.all_reduce(tensor.fill_(1), async_op=step % 2)
                assert (work is None or work.wait()) and tensor.item() == 2
            done.set()
        thread = threading.Thread(target=reduce)
        thread.start()
        while thread.is_alive():
            collexport.disable()
            assert not gc.callbacks and collexport.status().state == "unknown"
            collexport.enable()
            time.sleep(0.05)
        assert done.is_set()
    """
    job = start(IMPORTS + INIT + source + LOOP + END, ranks=2)
    job.wait_for_status(lambda report: report["state"] == "healthy")
    job.finish()
    assert job.said() == []
    wait_for(lambda: not job.pids(), "all hubs to end")


@on_both_kernels
def test_disable_ends_the_thread_and_the_hub_and_enable_brings_them_back(start):
    source = """
        until(Path("disable").exists)
        collexport.disable()
        until(lambda: threading.active_count() == 1)
        dist.barrier()
        until(Path("enable").exists)
        collexport.enable()
    """
    job = start(IMPORTS + INIT + source + LOOP + END, ranks=2)
    job.wait_for_status(lambda report: report["ranks_reporting"] == 2)
    job.tell("disable")
    wait_for(lambda: not job.pids(b"collexport.hub"), "the hub to end")
    job.tell("enable")
    job.wait_for_status(lambda report: report["state"] == "healthy")
    assert_quiet(job)


@on_both_kernels
def test_a_collection_at_every_allocation_deadlocks_nothing_and_stays_set(start):
    source = """
        gc.freeze()
        gc.set_threshold(1, 1, 1)
        before = time.monotonic()
        while not collexport.status().ranks or time.monotonic() < before + 2:
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        assert gc.get_threshold() == (1, 1, 1) and gc.isenabled()
    """
    assert_quiet(start(IMPORTS + INIT + source, ranks=1))


@pytest.mark.alone
def test_dense_sampling_disturbs_neither_the_collector_nor_the_random_numbers(start):
    source = """
        import random
        from collexport.probe.sampling import thread_sampler
        thread_sampler.SAMPLE_NS = 200_000
        random.seed(1)
        gc.set_threshold(20, 2, 2)
        def work():
            until = time.monotonic() + 0.1 * (1 + rank)
            while time.monotonic() < until:
                [[n] for n in range(100)]
                assert gc.isenabled()
        while not [f for f in collexport.status().findings if f.cause != "unknown"]:
            thread = threading.Thread(target=work)
            thread.start()
            work()
            thread.join()
            dist.barrier()
        assert random.random() == random.Random(1).random()
        Path(f"sampled-{rank}").touch()
        os._exit(0)
    """
    job = start(IMPORTS + INIT + source, ranks=2)
    wait_for(lambda: list(job.folder.glob("sampled-*")), lambda: job.log)
    assert "AssertionError" not in job.log


@on_both_kernels
def test_what_a_signal_handler_raises_always_reaches_the_job(start):
    source = """
        from any_torch import reduce_scatter_single
        import signal
        class Preempted(Exception):
            pass
        def on_alarm(*_):
            raise Preempted
        signal.signal(signal.SIGALRM, on_alarm)

        def pause():
            gc.collect()
            time.sleep(0.001)
        def reduce():
            dist.all_reduce(torch.ones(1), async_op=True).wait()
            reduce_scatter_single(torch.ones(1), torch.ones(1))

        for work, times in [(pause, 3), (reduce, 300)]:
            for attempt in range(times):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-5)
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        work()
                    time.sleep(10)
                    sys.exit(f"lost in {work.__name__}")
                except Preempted:
                    pass
    """
    job = start(IMPORTS + INIT + source + END, ranks=1)
    assert_quiet(job)


@on_both_kernels
@pytest.mark.parallel
def test_the_caller_gets_torchs_own_work_and_no_tensor_is_kept(start):
    source = """
        from any_torch import reduce_scatter_single
        def freed(issue):
            tensor = torch.ones(4)
            issue(tensor)
            storage = weakref.ref(tensor.untyped_storage())
            del tensor
            until(lambda: storage() is None)

        def waited(work):
            assert type(work) is dist.Work and work.wait()

        freed(dist.all_reduce)
        freed(lambda tensor: waited(dist.all_reduce(tensor, async_op=True)))
        freed(lambda tensor: dist.all_reduce(tensor, async_op=True))
        freed(lambda tensor: waited(reduce_scatter_single(tensor, torch.ones(8), async_op=True)))

        def unwaited(tensor):
            if rank == 0:
                work = dist.isend(tensor, 1)
                dist.barrier()
            else:
                dist.recv(tensor, 0)
                dist.barrier()

        for _ in range(20):
            freed(unwaited)
        from collexport.probe.capture import work_tracking
        kept = ["_waitables", "_unwaited", "_in_flight", "_callbacks"]
        until(lambda: not any(getattr(work_tracking, name) for name in kept))
    """
    assert_quiet(start(IMPORTS + INIT + source, ranks=2))


@on_both_kernels
@pytest.mark.parallel
def test_dynamo_compiles_the_same_frames_and_none_of_ours(start):
    source = """
        import json, torch._dynamo
        from torch._dynamo.utils import counters
        graphs = []
        def backend(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
            return graph

        @torch.compile(backend=backend)
        def step(x):
            x = x * 2
            dist.all_reduce(x)
            torch._dynamo.graph_break()
            work = dist.all_reduce(x, async_op=True)
            gc.collect()
            work.wait()
            dist.barrier()
            return x + 1

        for _ in range(3):
            assert step(torch.ones(2)).tolist() == [3, 3]
        traced = [ref().co_filename for ref in torch._dynamo.convert_frame.input_codes.seen if ref()]
        assert traced and not [name for name in traced if "collexport/probe" in name], traced
        calls = [[name.split(" at 0x")[0] for name in graph] for graph in graphs]
        Path("result-0.json").write_text(json.dumps([calls, sum(counters["graph_break"].values())]))
        dist.destroy_process_group()
    """
    jobs = [start(IMPORTS + INIT + source, ranks=1, preload=TRAINING, disabled=off) for off in (0, 1)]
    assert jobs[0].finish() == jobs[1].finish()


@on_both_kernels
@pytest.mark.parallel
def test_forked_workers_record_nothing_and_keep_no_socket(start):
    source = """
        def sockets():
            links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
            return {link.rpartition("/")[2] for link in links if "socket:" in link}

        dist.init_process_group("gloo")
        torchs = sockets()
        collexport.enable()
        until(lambda: collexport.status().ranks)
        ours = sockets() - torchs
        assert ours

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return len(gc.callbacks) + len(sockets() & ours)

        loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
        assert [int(x) for x in loader] == [0] * 4
        dist.barrier()
        until(lambda: collexport.status().ranks[0].collectives == 1)
    """
    assert_quiet(start(IMPORTS + source, ranks=1))


@pytest.mark.smoke
def test_a_dead_hub_costs_one_warning_and_is_started_again(start):
    fatal_sigpipe = "        import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
    job = start(IMPORTS + fatal_sigpipe + INIT + LOOP + END)
    for _ in range(2):
        run = job.wait_for_status(lambda report: report["ranks_reporting"] == 4)["run_id"]
        os.kill(job.hub_pid(), signal.SIGKILL)
        job.wait_for_status(lambda report, run=run: report["run_id"] not in ("", run))
    job.wait_for_status(lambda report: report["state"] == "healthy")
    job.finish()
    (warning,) = job.lines()
    assert "takes no events" in warning


def test_a_stopped_hub_costs_one_warning_and_the_report_is_unknown(start):
    source = """
        until(lambda: collexport.status().state == "unknown")
    """
    job = start(IMPORTS + INIT + LOOP + source + END)
    job.wait_for_status(lambda report: report["state"] == "healthy")
    os.kill(job.hub_pid(), signal.SIGSTOP)
    job.wait_for_log("takes no events")
    job.finish()
    assert len(job.lines()) == 1


@pytest.mark.parametrize("hub", ["absent", "mute"])
@pytest.mark.parallel
def test_a_given_hub_that_does_not_answer_costs_one_warning(start, hub):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1] if hub == "mute" else free_port()
        job = start(IMPORTS + INIT + LOOP + END, ranks=2, hub=f"http://127.0.0.1:{port}")
        job.wait_for_log(f"the hub at http://127.0.0.1:{port} takes no events")
        job.finish()
    assert len(job.lines()) == 1


@pytest.mark.parallel
def test_failed_sends_leave_no_garbage_that_holds_their_batches(start):
    source = """
        from collexport.protocol.local import HubError
        until(Path("stop").exists)
        kept = sum(type(thing) is HubError for thing in gc.get_objects())
        assert kept <= 1, kept
    """
    with socket.create_server(("127.0.0.1", 0)) as rude:
        rude.settimeout(60)
        hub = f"http://127.0.0.1:{rude.getsockname()[1]}"
        job = start(IMPORTS + "        gc.disable()" + INIT + source + END, ranks=1, hub=hub)
        for _ in range(5):
            rude.accept()[0].close()
    job.finish()


def test_a_hub_that_cannot_load_says_why(start, tmp_path):
    (tmp_path / "uvicorn.py").write_text("raise ImportError('uvicorn is broken')")
    job = start(IMPORTS + INIT + LOOP + END, ranks=2, env={"PYTHONPATH": str(tmp_path)})
    job.wait_for_log("uvicorn is broken")
    job.finish()
    assert len(job.lines()) == 1


@pytest.mark.parallel
def test_without_rank_0_one_warning_names_the_remedy(start):
    source = """
        import collexport.probe.transport.discovery
        collexport.probe.transport.discovery.LOOKUP_SECONDS = 1
        if os.environ["RANK"] != "0":
            collexport.enable()
        dist.init_process_group("gloo")
    """
    job = start(IMPORTS + source + LOOP + END, ranks=3)
    job.wait_for_log("COLLEXPORT_HUB")
    job.finish()
    assert len(job.lines()) == 1


@pytest.mark.parallel
def test_the_hub_is_no_child_of_the_job_and_stays_off_its_cores(start):
    cores = os.sched_getaffinity(0)
    source = f"""
        os.sched_setaffinity(0, [{min(cores)}])
        collexport.enable()
        dist.init_process_group("gloo")
    """
    job = start(IMPORTS + source + LOOP + END, ranks=1)
    job.wait_for_status(lambda report: report["ranks"])
    hub, rank = job.hub_pid(), job.processes[0].pid
    assert os.getsid(hub) != os.getsid(rank)
    with open(f"/proc/{hub}/status") as status, open(f"/proc/{hub}/maps") as maps:
        assert f"PPid:\t{rank}\n" not in status.read()
        assert "libtorch" not in maps.read()
    assert len(cores) == 1 or min(cores) not in os.sched_getaffinity(hub)
