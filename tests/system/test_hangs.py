"""Real ranks that wait for one that does not come."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.fork_server import TRAINING
from tests.harness import ROOT, get, wait_for
from tests.system.stuck import END, PRELUDE, line_of, only_finding

pytestmark = [pytest.mark.job, pytest.mark.parallel]


@pytest.fixture
def run(start):
    def run(source, **options):
        return start(PRELUDE + source + END, **{"hang_after_seconds": 2, **options})

    return run


@pytest.mark.smoke
def test_a_rank_with_fewer_batches_is_named_with_each_ranks_count(run):
    job = run("""
        def clean_up():
            time.sleep(1000)  # ASLEEP
        steps(7 if rank == 2 else 10)
        clean_up()
    """)
    finding = only_finding(job, "hang", [2])
    assert (finding["state"], finding["cause"]) == ("hung", "blocked")
    assert finding["where"] == line_of(job, "ASLEEP") + "in clean_up"
    evidence = finding["evidence"]
    assert evidence["collectives"] == {"0": 8, "1": 8, "2": 7, "3": 8}
    assert (evidence["collective"], evidence["waiting"], evidence["missing"]) == (
        "ALLREDUCE #7 on world",
        [0, 1, 3],
        [2],
    )
    assert [stack["ranks"] for stack in evidence["stacks"]] == [[2], [0, 1, 3]]
    assert re.search(r'collexport_finding{.*kind="hang".*rank="2".*} 1', get(f"{job.url}/metrics"))
    for kinds, code in [("hang,rank_lost", 1), ("straggler", 0)]:
        command = [sys.executable, "-m", "collexport", "status", job.url, "--fail-on", kinds]
        assert subprocess.run(command, capture_output=True).returncode == code


@pytest.mark.usefixtures("capture")
def test_ranks_that_wait_inside_ddp_are_not_blamed_and_a_hang_that_resolves_clears(run):
    job = run("""
        def note(finding):
            assert threading.current_thread() is not threading.main_thread()
            Path(f"{finding.kind}-{finding.ranks[0]}-{finding.cleared}-{rank}").touch()
        collexport.on_finding(note)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(5):
            if (rank, step) == (1, 3):
                until("go")
            model(torch.ones(2)).sum().backward()
    """, ranks=3, hang_after_seconds=4, preload=TRAINING)  # fmt: skip
    assert only_finding(job, "hang", [1])["where"].endswith("in until")
    wait_for(lambda: len(list(job.folder.glob("hang-1-False-*"))) == 3, "on_finding on every rank")
    job.tell("go")
    job.wait_for_log("cleared: the hang is over")
    wait_for(lambda: len(list(job.folder.glob("hang-1-True-*"))) == 3, "on_finding again")
    assert job.status()["findings"] == []
    job.finish()


@pytest.mark.usefixtures("capture")
def test_an_extra_barrier_is_traced_to_where_the_call_sites_parted(run):
    job = run("""
        steps(3)
        if rank == 0:
            dist.barrier()  # EXTRA
        dist.barrier()  # FIRST
        dist.barrier()  # SECOND
        until("never")
    """, ranks=3)  # fmt: skip
    parted = only_finding(job, "hang", [1, 2])["evidence"]["parted"]
    assert parted["collective"] == "BARRIER #3 on world"
    lines = [([1, 2], line_of(job, "FIRST")), ([0], line_of(job, "EXTRA"))]
    assert [
        (side["ranks"], side["call_site"].removesuffix("in <module>")) for side in parted["sides"]
    ] == lines
    assert line_of(job, "EXTRA") in job.log


@pytest.mark.paired
def test_a_wait_that_is_expected_is_no_hang_and_one_that_is_not_shows_the_work(run):
    job = run("""
        def tokenise(word):
            while not Path(word).exists():
                # Longer than a switch interval, or Python may never force this thread to hand over the GIL.
                for number in range(200_000):
                    str(number).split()
        if rank == 0:
            with collexport.expect_wait():
                tokenise("go")
        dist.barrier()
        if rank == 0:
            tokenise("never")
    """, ranks=2, hang_after_seconds=1)  # fmt: skip
    for _ in range(6):  # reports of six different seconds, long after the limit
        seen = job.wait_for_status(lambda report: "as expected by rank 0" in report["summary"])[
            "generated_at"
        ]
        assert job.wait_for_status(lambda report, seen=seen: report["generated_at"] != seen)["findings"] == []
    job.tell("go")
    finding = only_finding(job, "hang", [0])
    assert (finding["cause"], finding["evidence"]["collective"]) == ("compute", "BARRIER #1 on world")
    assert ("still working" in finding["summary"], finding["state"]) == (True, "degraded")


@pytest.mark.paired
def test_the_verdict_comes_before_the_groups_timeout_and_outlasts_it(run):
    job = run("""
        if rank == 1:
            until("never")
    """, ranks=3, hang_after_seconds=60, env={"TIMEOUT": "15"})  # fmt: skip
    assert only_finding(job, "hang", [1])["state"] == "hung"
    job.processes[0].wait()
    assert job.log.index("collexport: rank 1") < job.log.index("Timed out")
    job.wait_for_status(lambda report: report["state"] == "failed")
    only_finding(job, "hang", [1])


def test_a_rank_that_saves_a_checkpoint_gets_ten_times_as_long(run):
    job = run("""
        class Slow:
            def __reduce__(self):
                until("never")
        if rank == 0:
            torch.save(Slow(), "checkpoint.pt")
    """, ranks=2, hang_after_seconds=0.8)  # fmt: skip
    finding = only_finding(job, "hang", [0])
    assert finding["cause"] == "checkpoint"
    assert finding["lost_seconds"] >= 8


@pytest.mark.paired
def test_a_rank_that_compiles_gets_ten_times_as_long(run):
    job = run("""
        step = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: until("never"))
        with collexport.expect_wait():  # importing the compiler takes a while too
            torch.compile(lambda x: x * 2, backend="eager")(torch.ones(1))
            dist.barrier()
        if rank == 1:
            step(torch.ones(1))
    """, ranks=2, hang_after_seconds=0.8)  # fmt: skip
    finding = only_finding(job, "hang", [1])
    assert finding["cause"] == "compiling"
    assert finding["lost_seconds"] >= 8


@pytest.mark.usefixtures("capture")
def test_two_ranks_that_both_send_first_are_a_cycle(run):
    job = run("""
        if rank in (1, 3):
            dist.send(torch.ones(1), 4 - rank, tag=7)
            dist.recv(torch.ones(1), 4 - rank, tag=7)
    """)
    finding = only_finding(job, "hang", [1, 3])
    assert finding["evidence"]["cycle"] == {"1": [3], "3": [1]}
    assert "SEND to rank 3 with tag 7" in job.log


def test_waits_are_followed_through_named_groups_in_global_ranks(run):
    job = run("""
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        collexport.name_group(pair := dist.new_group([2, 3]), "experts")
        steps(1, mesh.get_group("tp"))
        dist.barrier()
        if rank == 3:
            until("never")
        if rank == 2:
            steps(1, pair)
        steps(1, mesh.get_group("dp")) if rank != 1 else dist.recv(torch.ones(1), 0)
    """)
    assert only_finding(job, "hang", [3])["evidence"]["collective"] == "ALLREDUCE #0 on experts"
    assert "rank 0: in ALLREDUCE #0 on dp" in job.log
    assert 'group="tp"' in get(f"{job.url}/metrics")


def test_new_group_called_by_only_some_ranks_is_named(run):
    job = run("""
        dist.new_group([0, 1]) if rank == 0 else dist.barrier()
    """, ranks=2)  # fmt: skip
    assert "new_group" in only_finding(job, "hang", [0, 1])["summary"]


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("how", ["ctypes.PyDLL(None).sleep(1000)", "os.kill(os.getpid(), signal.SIGSTOP)"])
def test_a_rank_that_holds_the_gil_or_is_stopped_is_named_by_its_silence(run, culprit, how):
    job = run(f"""
        steps(5)
        dist.broadcast(torch.ones(1), 1)  # LAST
        dist.barrier()  # VERY LAST
        if rank == {culprit}:
            {how}  # STAYS
    """, ranks=3)  # fmt: skip
    finding = only_finding(job, "hang", [culprit])
    assert ("is silent, with no sign of work" in finding["summary"], finding["state"]) == (True, "hung")
    assert finding["evidence"]["last_call"][str(culprit)].startswith("BARRIER #6 on world")
    line = line_of(job, "VERY LAST" if "SIGSTOP" in how else "STAYS")  # py-spy leaves a stopped process alone
    job.wait_for_status(lambda report: report["findings"][0]["where"].startswith(line))


def test_a_rank_that_computes_without_releasing_the_gil_does_not_hang_the_job(run):
    job = run("""
        steps(2)
        if rank == 1:
            sum(range(10**15))
    """, ranks=2)  # fmt: skip
    finding = only_finding(job, "hang", [1])
    assert (finding["state"], finding["cause"]) == ("degraded", "compute")


@pytest.mark.paired
def test_a_rank_that_is_stopped_inside_a_collective_is_named(run):
    job = run("""
        if rank == 1:
            print("ready")
        else:
            until("go")
    """, ranks=3, hang_after_seconds=6)  # fmt: skip
    job.wait_for_status(lambda report: [info["collectives"] for info in report["ranks"]] == [0, 1, 0])
    os.kill(job.processes[1].pid, signal.SIGSTOP)
    job.tell("go")
    only_finding(job, "hang", [1])


@pytest.mark.paired
def test_dropped_events_give_no_finding_and_a_later_hang_is_still_found(run):
    job = run("""
        for step in range(600):
            dist.all_reduce(torch.ones(1 + step % 5))
            dist.broadcast(torch.ones(2), step % size, async_op=True).wait()
        time.sleep(5)  # with the ends of the last calls dropped
        assert collexport.status().findings == () and all(info.dropped for info in collexport.status().ranks)
        dist.barrier()
        if rank == 1:
            until("never")
    """, ranks=3, queue_size=31)  # fmt: skip
    assert only_finding(job, "hang", [1])["evidence"]["collective"] == "BARRIER #1201 on world"


@pytest.mark.usefixtures("capture")
@pytest.mark.paired
def test_an_isend_that_is_never_waited_for_is_no_hang(run):
    job = run("""
        kept = dist.isend(torch.ones(1), 1, tag=5) if rank == 0 else None
        time.sleep(4)
        for _ in range(40):
            steps(1)
            time.sleep(0.1)
        print("done")
    """, ranks=2, hang_after_seconds=1.5)  # fmt: skip
    job.wait_for_log("done")
    assert (job.status()["findings"], job.said()) == ([], [])


@pytest.mark.alone
def test_a_thread_that_listens_while_its_rank_works_is_no_hang(run):
    job = run("""
        if rank == 0:
            listener = threading.Thread(target=dist.recv, args=[torch.ones(1), 1])
            listener.start()
        busy_until = time.monotonic() + 8
        while time.monotonic() < busy_until:
            sum(range(100_000))
        listener.join() if rank == 0 else dist.send(torch.ones(1), 0)
    """, ranks=2, hang_after_seconds=4)  # fmt: skip
    job.finish()
    assert job.said() == []


@pytest.mark.paired
def test_delays_inside_expect_wait_make_no_straggler(run):
    job = run("""
        for _ in range(100):
            with collexport.expect_wait():
                time.sleep(0.1 * (rank == 1))
            time.sleep(0.02)
            steps(1)
        assert collexport.status().state == "healthy"
    """, ranks=2, window_seconds=10)  # fmt: skip
    job.finish()
    assert job.said() == []


@pytest.mark.alone
def test_the_example_of_two_jobs_on_overlapping_groups_raises_no_finding(start):
    job = start(ROOT / "examples" / "two_jobs.py", hang_after_seconds=5)
    wait_for(
        lambda: {"encoder", "decoder"} <= set(re.findall(r'group="(\w+)"', get(f"{job.url}/metrics") or "")),
        "names",
    )
    job.finish()
    assert "rank 1: {'encoder': 3.0, 'decoder': 3.0}, findings: 0" in job.log
    assert job.said() == []
