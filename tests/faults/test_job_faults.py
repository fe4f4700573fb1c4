"""What the job does beside us, and what goes wrong in our own code inside it."""

import re
import signal
import textwrap

import pytest

from tests.faults.steady import SOURCE, assert_unharmed, start_steady, wait_for_ranks
from tests.harness import Failing, get

pytestmark = [pytest.mark.job, pytest.mark.parallel]

ENABLE, LOOP, END = (
    "    collexport.enable()\n",
    "    while not stop.item():\n",
    "    dist.destroy_process_group()\n",
)


def start_changed(start, *changes, **options):
    """The steady job, with code put before some of its lines."""
    source = SOURCE
    for line, code in changes:
        assert line in source
        source = source.replace(line, textwrap.indent(textwrap.dedent(code), "    ") + "\n" + line)
    return start_steady(start, source=source, **options)


def breaking(owner, name):
    """On rank 1, with an error that comes from no code of the job's."""
    return f"""
        import functools, operator, collexport.probe.transport.batcher, collexport.probe.capture.python_kernel
        while len(collexport.status().ranks) < 2:
            time.sleep(0.05)
        if rank == 1:
            collexport.probe.{owner}.{name} = staticmethod(functools.partial(operator.truediv, 1, 0))
    """


def assert_logged_once(job, stage):
    assert re.findall("expected error in (.*?)\\. ", job.log) == [stage]


@pytest.mark.parametrize(
    ("stage", "owner", "name"),
    [
        ("sampling", "sampling.thread_sampler.ThreadSampler", "sample"),
        ("timing GC", "sampling.gc_monitor.GcMonitor", "take_pauses"),
    ],
)
def test_an_error_in_a_stage_switches_off_that_stage_alone(start, stage, owner, name):
    job = start_changed(start, (LOOP, breaking(owner, name)), kind=Failing)
    report = wait_for_ranks(job, "healthy", lambda report: report["notes"])
    assert report["notes"] == [f"On rank 1, monitoring goes on without {stage}: the job's log has the error."]
    assert re.search(r"^collexport_probe_errors_total{.*} 1.0$", get(f"{job.url}/metrics"), re.MULTILINE)
    assert_unharmed(start, job)
    assert_logged_once(job, stage)


def test_a_hang_is_still_found_where_no_stack_can_be_taken(start):
    changes = (LOOP, breaking("sampling.stacks", "sample")), (LOOP, "time.sleep(600 * rank)")
    job = start_changed(start, *changes, kind=Failing, hang_after_seconds=2)
    report = job.wait_for_status(lambda report: report["state"] == "hung" and report["notes"])
    assert (report["findings"][0]["ranks"], report["findings"][0]["cause"]) == ([1], "unknown")
    assert_logged_once(job, "taking stacks")


@pytest.mark.usefixtures("capture")
def test_a_rank_whose_capture_has_failed_is_not_accused_of_a_hang_that_it_waits_in(start):
    hang = "dist.recv(stop, 1) if rank == 0 else dist.barrier()"
    changes = (LOOP, breaking("capture.call_metadata.MetadataCache", "add_call")), (END, hang)
    job = start_changed(start, *changes, kind=Failing, hang_after_seconds=2)
    report = wait_for_ranks(job, "starting", lambda report: report["notes"])
    assert "goes on without capture" in report["notes"][0]
    job.tell("stop")
    report = job.wait_for_status(lambda report: report["findings"])
    assert [(finding["kind"], finding["ranks"]) for finding in report["findings"]] == [("hang", [])]
    assert_logged_once(job, "capture")


def test_a_rank_whose_sender_has_failed_counts_as_not_reporting(start):
    job = start_changed(
        start, (LOOP, breaking("transport.sender.Sender", "_wait_for_next_batch")), kind=Failing
    )
    wait_for_ranks(job, "unknown", lambda report: report["ranks_reporting"] < 2)
    assert_unharmed(start, job)
    assert_logged_once(job, "the sender")


@pytest.mark.usefixtures("capture")
def test_on_a_torch_that_cannot_be_captured_enable_warns_and_the_job_runs(start):
    job = start_changed(start, (ENABLE, "del torch._C._dispatch_keyset_full_after"), kind=Failing)
    assert "cannot be captured" in wait_for_ranks(job, "unknown")["summary"]
    assert_unharmed(start, job)
    assert job.log.count("expected error in capture") == 2


@pytest.mark.usefixtures("capture")
def test_a_rank_that_does_not_call_enable_is_missed_and_not_accused(start):
    job = start_changed(start, (ENABLE, "import os\nif os.environ['RANK'] == '1': collexport.enable = int"))
    assert (
        "only 1 of 2 ranks report"
        in wait_for_ranks(job, "unknown", lambda r: "of 2" in r["summary"] or not r["job"])["summary"]
    )
    assert_unharmed(start, job)


@pytest.mark.usefixtures("capture")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.paired
@pytest.mark.whole_exit
def test_a_signal_ends_the_ranks_as_it_would_without_us(start, number):
    job = start_changed(start, (LOOP, "dist.barrier()\ntime.sleep(600)"))
    job.wait_for_status(lambda report: [rank["collectives"] for rank in report["ranks"]] == [1, 1])
    for process in job.processes:
        process.send_signal(number)
    assert job.wait() == [-number] * 2
    assert not job.wait_for_status(lambda report: report["state"] == "stopped")["findings"]


@pytest.mark.parametrize("during", ["finish_timing", "leave", "sleep", "join"])
@pytest.mark.whole_exit
def test_ctrl_c_while_we_wait_at_exit_leaves_no_traceback_and_no_callback(start, during):
    source = f"""
        import atexit, json, signal, sys, time, torch, torch.distributed as dist, collexport
        from pathlib import Path
        from collexport.probe.capture import work_tracking

        def interrupt(frame, event, function):
            name = function.__name__ if event == "c_call" else frame.f_code.co_name
            if name == "{during}" and "collexport/probe" in frame.f_code.co_filename:
                Path("interrupted").touch()
                signal.raise_signal(signal.SIGINT)

        @atexit.register
        def count_callbacks():
            Path(f"result-{{rank}}.json").write_text(json.dumps(len(work_tracking._callbacks)))

        collexport.enable()
        dist.init_process_group("gloo")
        if (rank := dist.get_rank()) == 0:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            atexit.register(sys.setprofile, interrupt)
        while rank == 1 and not Path("result-0.json").exists():
            time.sleep(0.02)
    """
    job = start(source, ranks=2)
    assert job.finish() == [0, 0]
    assert (job.folder / "interrupted").exists()
    assert "KeyboardInterrupt" not in job.log


@pytest.mark.usefixtures("capture")
def test_torchs_own_tools_work_beside_us_and_the_jobs_set_up_is_left_as_it_was(start):
    before = """
        import faulthandler, gc, logging, os, pickle, signal, threading
        import prometheus_client
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        logging.basicConfig(level=logging.ERROR)
        faulthandler.enable()
        signal.signal(signal.SIGTERM, print)
        gc.freeze(), gc.disable()

        def set_up():
            ours = logging.getLogger("collexport")
            return (
                [metric.name for metric in prometheus_client.REGISTRY.collect()],
                trace.get_tracer_provider(),
                (logging.root.level, *logging.root.handlers, ours.level, ours.propagate, *ours.handlers),
                faulthandler.is_enabled(),
                [signal.getsignal(number) for number in signal.valid_signals()],
                signal.pthread_sigmask(signal.SIG_BLOCK, []),
                (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0),
                (threading.excepthook, sys.getswitchinterval(), sys.gettrace()),
                {name: value for name, value in os.environ.items() if not name.startswith("_COLLEXPORT")},
            )

        with torch.profiler.profile():  # its first use sets variables of its own
            pass
        was = set_up()
    """
    after = """
        profiler.stop()
        assert set_up() == was, (set_up(), was)
        assert sum(event.name == "gloo:all_reduce" for event in profiler.events()) >= len(results)
        assert pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    """
    changes = (ENABLE, before), (LOOP, "(profiler := torch.profiler.profile()).start()"), (END, after)
    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "TORCH_FR_BUFFER_SIZE": "100"}
    job = start_changed(start, *changes, env=env)
    wait_for_ranks(job, "healthy")
    assert_unharmed(start, job)
