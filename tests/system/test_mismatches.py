"""Real ranks that disagree about a collective, and ones that only seem to."""

from importlib.metadata import version

import pytest

from tests.harness import wait_for
from tests.system.stuck import END, PRELUDE, line_of, only_finding

pytestmark = [pytest.mark.job, pytest.mark.parallel]

HIDES_REDUCE_OP = version("torch").startswith(("2.8.", "2.9."))


def sides(finding):
    return [(side["ranks"], side["value"]) for side in finding["evidence"]["sides"]]


@pytest.mark.parametrize("at_once", ["", "1"], ids=["with the hub up", "right after init"])
@pytest.mark.usefixtures("capture")
@pytest.mark.paired
def test_shapes_that_differ_are_found_although_the_launcher_kills_all_ranks(start, at_once):
    source = """
        dist.barrier()
        for size in [50, 60, 300 if rank == 1 else 100]:  # Python does not see the native kernel's last two
            dist.all_reduce(torch.ones(2, size))  # ODD
    """
    job = start(PRELUDE + source + END, torchrun=[], env={"AT_ONCE": at_once})
    assert job.wait() != [0]
    job.wait_for_status(lambda report: report["state"] == "failed")
    finding = only_finding(job, "mismatch", [1], logged=False)
    assert (finding["evidence"]["field"], sides(finding)) == (
        "shapes",
        [([0, 2, 3], "[2, 100]"), ([1], "[2, 300]")],
    )
    assert finding["where"].startswith(line_of(job, "ODD"))


@pytest.mark.parametrize(
    ("call", "field", "usual", "odd"),
    [
        (
            "all_reduce(torch.ones(4, dtype=torch.int32 if odd else torch.float32))",
            "dtypes",
            "float32",
            "int32",
        ),
        pytest.param(
            "all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)",
            "reduce_op",
            "SUM",
            "MAX",
            marks=pytest.mark.skipif(HIDES_REDUCE_OP, reason="this torch hides the reduce operation"),
        ),
        ("broadcast(torch.ones(4), 2 if odd else 0)", "root", 0, 2),
        ("barrier() if odd else steps(1)", "operation", "ALLREDUCE", "BARRIER"),
    ],
    ids=lambda value: value if value in ("dtypes", "reduce_op", "root", "operation") else "",
)
def test_a_mismatch_shows_the_field_and_each_sides_value(start, call, field, usual, odd):
    source = f"""
        odd = rank == 2
        steps(2)
        dist.{call}
    """
    finding = only_finding(start(PRELUDE + source + END, ranks=3), "mismatch", [2])
    assert (finding["evidence"]["field"], sides(finding)) == (field, [([0, 1], usual), ([2], odd)])
    assert f"{usual} on ranks 0, 1, but {odd} on rank 2" in finding["summary"]


@pytest.mark.smoke
def test_a_message_received_as_another_dtype_names_both_ends(start):
    source = """
        integers = torch.ones(4, dtype=torch.int32)
        dist.send(torch.ones(4), 1, tag=3) if rank == 0 else dist.recv(integers, 0, tag=3)
    """
    assert only_finding(start(PRELUDE + source + END, ranks=2), "mismatch", [0, 1])["state"] == "degraded"


def test_an_extra_barrier_that_ends_in_a_mismatch_shows_where_the_call_sites_parted(start):
    source = """
        if rank == 0:
            dist.barrier()  # EXTRA
        dist.barrier()  # USUAL
        steps(1)
    """
    job = start(PRELUDE + source + END)
    lines = [side["call_site"] for side in only_finding(job, "mismatch", [0])["evidence"]["parted"]["sides"]]
    assert lines == [line_of(job, mark) + "in <module>" for mark in ("USUAL", "EXTRA")]


def test_two_threads_on_one_group_are_named(start):
    source = """
        def issue(name, dtype):
            thread = threading.Thread(target=dist.all_reduce, args=[torch.ones(4, dtype=dtype)], name=name)
            thread.start()
            thread.join()
        for turn in [("gradients", torch.float32), ("metrics", torch.int32)][:: 1 if rank else -1]:
            issue(*turn)
    """
    finding = only_finding(start(PRELUDE + source + END, ranks=3), "mismatch", [0])
    assert "the threads gradients and metrics" in finding["summary"]


def test_new_group_in_different_orders_is_named(start):
    source = """
        for ranks in [[0, 1], [1, 2]][:: -1 if rank == 1 else 1]:
            dist.new_group(ranks)
    """
    finding = only_finding(start(PRELUDE + source + END, ranks=3), "mismatch", [1])
    assert "new_group" in finding["summary"]
    assert sides(finding) == [([0, 2], "[0, 1]"), ([1], "[1, 2]")]


@pytest.mark.usefixtures("capture")
def test_what_may_differ_between_ranks_is_no_mismatch(start):
    source = """
        for _ in range(3):
            sent = torch.ones(size * (rank + 1), 2)
            dist.all_to_all_single(torch.ones(6, 2), sent, [1, 2, 3], [rank + 1] * size)
            many = [torch.ones(2) for _ in range(size)] if rank == 1 else None
            dist.gather(torch.ones(2), many, dst=1)
            dist.scatter(torch.ones(2), many, src=1)
            dist.all_gather_object([None] * size, "x" * 100 * rank)
            dist.gather_object("x" * 100 * rank, [None] * size if rank == 0 else None)
            dist.scatter_object_list([None], ["", "x" * 99, [1]] if rank == 0 else None)
            dist.broadcast_object_list(["x" * 500 if rank == 0 else None])
            dist.all_reduce((torch.arange(8) <= rank).float().to_sparse())
            if rank == 0:
                dist.broadcast(torch.ones(1), 0)
                assert sorted(dist.recv(torch.ones(9), tag=1) for _ in range(2)) == [1, 2]
            else:
                dist.broadcast(torch.zeros(1), 0)
                dist.send(torch.ones(rank, 3), 0, tag=1)
            dist.barrier()
            if rank == 2:
                dist.send(torch.ones(2, 3, dtype=torch.int64), 0, tag=1)
            elif rank == 0:
                dist.recv(torch.ones(6, dtype=torch.int64), 2, tag=1)
        # Messages apart, the ranks have made the same calls, and the hub has seen them all.
        while [info.collectives for info in collexport.status().ranks] != [3 * 15 + n for n in (9, 3, 6)]:
            time.sleep(0.1)
        print("compared")
    """
    job = start(PRELUDE + source + END, ranks=3)
    wait_for(lambda: job.log.count("compared") == 3, lambda: job.log)
    assert job.status()["findings"] == []


def test_ranks_that_are_enabled_at_different_points_are_no_mismatch(start):
    source = """
        if rank == 0:
            collexport.enable()
        dist.barrier()
        collexport.enable()
        for step in range(20):
            dist.all_reduce(torch.ones(1 + step))
    """
    job = start(PRELUDE.replace("collexport.enable()", "") + source + END, ranks=2, env={"AT_ONCE": "1"})
    report = job.wait_for_status(lambda report: [info["collectives"] for info in report["ranks"]] == [22, 21])
    assert report["findings"] == []
