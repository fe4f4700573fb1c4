"""Nodes are told apart by shared memory, whatever their names."""

import pytest

from tests.harness import wait_for

pytestmark = [pytest.mark.job, pytest.mark.parallel]

JOB = """
    import json, os, socket, time
    from pathlib import Path
    if name := os.environ.get("OWN_NAME"):
        import ctypes
        assert ctypes.CDLL(None).unshare(0x04000000) == 0  # CLONE_NEWUTS
        socket.sethostname(name)
    import collexport
    import torch.distributed as dist

    collexport.enable()
    dist.init_process_group("gloo")
    rank, odd = dist.get_rank(), dist.new_group([1, 2])
    answers = [collexport.same_node(), collexport.same_node(source_rank=2), collexport.same_node(odd, 1)]
    Path(f"result-{rank}.json").write_text(json.dumps(answers))
    while not Path("stop").exists():
        time.sleep(0.1)
    dist.barrier()
"""
FAILING = """
    import errno, json, os
    from pathlib import Path
    from unittest import mock
    import collexport
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, answers = dist.get_rank(), []
    errors = [(0, OSError(errno.ENOSPC, "full")), (1, PermissionError()), (1, ValueError("odd"))]
    for culprit, error in errors:
        with mock.patch("os.open", side_effect=error if rank == culprit else os.open):
            answers.append(collexport.same_node())
    try:
        collexport.same_node(source_rank=3)
    except ValueError as error:
        answers.append(str(error))
    Path(f"result-{rank}.json").write_text(json.dumps(answers))
"""


def test_two_nodes_with_one_name_and_one_node_with_two(cluster, launch):
    a, b = cluster.add("twin"), cluster.add("twin")
    job = launch(JOB, on=[a, a, b], each=[{}, {"OWN_NAME": "alias"}, {}], env={"GLOO_SOCKET_IFNAME": "eth0"})
    report = job.wait_for_status(lambda report: len(report["ranks"]) == 3)
    first, second, third = (rank["node"] for rank in report["ranks"])
    assert first == second != third
    assert [rank["host"] for rank in report["ranks"]] == ["twin", "alias", "twin"]
    wait_for(lambda: len([*job.folder.glob("result-*")]) == 3, "the answers")
    wait_for(lambda: a.segments() == b.segments() == [], "the segments to go while the job runs")

    world = [[True, True, False], [False, False, True]]
    assert job.finish() == [[*world, []], [*world, [False, True]], [*world, [False, True]]]
    assert (job.said(), "resource_tracker" in job.log) == ([], False)


def test_a_failure_on_one_rank_leaves_nobody_waiting_and_nothing_behind(cluster, launch):
    node = cluster.add()
    job = launch(FAILING, on=[node] * 3)
    refusal = "source_rank=3 is not allowed: the group has members 0 to 2."
    assert job.finish() == [[[True, False, False], [True, False, True], [True, False, True], refusal]] * 3
    assert [("full" in line, "odd" in line) for line in job.said()] == [(True, False), (False, True)]
    assert node.segments() == []
