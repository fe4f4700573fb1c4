"""The ways in which plain torch starts, splits and compiles a job."""

import pytest

from tests.fork_server import COLD, TRAINING
from tests.harness import free_port, wait_for
from tests.launchers.watching import JOBS, NO_RANK, assert_has_learnt, find_straggler, finish, reports

pytestmark = pytest.mark.job

UPLOAD = "steering.py in upload_metrics"


def test_spawned_ranks_meet_by_tcp_file_and_store_and_each_group_is_a_run_with_its_own_ranks(launch):
    job, runs = launch(JOBS / "spawned.py", free_port(), wrapper=NO_RANK, window_seconds=20), []
    for method, culprit in (("tcp", 1), ("file", 0), ("store", 2)):
        runs.append(find_straggler(job, culprit, "blocked", UPLOAD, earlier=runs))
        job.wait_for_log(f"collexport: rank {culprit} (")
        assert job.status()["run_id"] == runs[-1]["run_id"]
        job.tell(method)
    results = job.finish()
    wait_for(lambda: not job.pids(), "the hubs to end")

    processes = {result["pid"]: number for number, result in enumerate(results)}
    members = [[processes[rank["pid"]] for rank in run["ranks"]] for run in runs]
    assert members == [[0, 1, 2], [1, 2], [2, 0, 1]]
    assert {(run["job"], run["window_seconds"]) for run in runs} == {("spawned", 10)}
    assert [report["state"] for report in reports(job).values()] == ["finished"] * 3
    assert {line.split(" (")[0] for line in job.said()} == {"rank 1", "rank 0", "rank 2"}
    assert_has_learnt(results[0])


def test_the_slow_stage_of_a_traced_pipeline_is_named(launch):
    job = launch(JOBS / "pipelined.py", ranks=3, preload=TRAINING)
    find_straggler(job, 1, "blocked", UPLOAD)
    finish(job, 1)


def test_compiled_models_break_no_more_often_and_a_straggler_is_seen_through_the_graph(launch):
    job = launch(JOBS / "compiled.py", ranks=2, preload=TRAINING, disabled=1)
    job.tell("stop")
    bare = job.finish()[0]

    job = launch(JOBS / "compiled.py", ranks=2, preload=TRAINING)
    find_straggler(job, 1, "blocked", UPLOAD)
    monitored = finish(job, 1)[0]
    assert monitored["counts"] == bare["counts"]
    assert all(counts["unique_graphs"] for counts in bare["counts"].values())
    assert bare["counts"]["dtensor"]["breaks"] == 0
    assert monitored["losses"][: len(bare["losses"])] == bare["losses"]


@pytest.mark.parallel
def test_enable_is_passed_down_to_spawned_processes_but_not_after_disable_nor_from_a_rank(launch):
    source = """
        import multiprocessing, collexport

        def expect(state, depth):
            assert collexport.status().state == state
            if depth:
                spawn(state, depth - 1)

        def spawn(state, depth=0):
            child = multiprocessing.get_context("spawn").Process(target=expect, args=(state, depth))
            child.start()
            child.join()
            assert child.exitcode == 0

        if __name__ == "__main__":
            collexport.enable(recording_dir="")
            spawn("starting", depth=1)
            collexport.disable()
            spawn("unknown")
            collexport.enable()
            import torch.distributed as dist
            dist.init_process_group("gloo")
            spawn("unknown")
            dist.destroy_process_group()
    """
    job = launch(source, preload=COLD)
    job.finish()
    assert job.lines() == []


@pytest.mark.parallel
def test_an_exception_is_shown_although_the_group_is_destroyed_at_exit(launch):
    source = """
        import atexit, torch.distributed as dist, collexport
        collexport.enable()
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)  # as Lightning does on NCCL
        raise ValueError("planted")
    """
    report = launch(source).wait_for_status(lambda report: report["state"] == "failed")
    assert report["summary"].endswith("failed with ValueError: planted")
