"""The shipped batch scripts and the manual's recipe, word for word, under a real Slurm."""

import json
import re
import shutil
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.cluster.slurm import Slurm
from tests.harness import ROOT, verdict, wait_for
from tests.hub.endpoint import Endpoint

pytestmark = pytest.mark.job

TRAIN, REQUEUE = (ROOT / "examples" / "slurm" / name for name in ("train.sbatch", "requeue.sbatch"))
JOB = """
    import os, sys, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    stop, node = torch.zeros(1), os.environ["SLURMD_NODENAME"]
    while not stop.item():
        time.sleep(0.05)
        if node == "node-b" and collexport.status().ranks_reporting == 2:
            exec(sys.argv[1])
        dist.all_reduce(stop.fill_(Path("stop").exists() or "SLURM_RESTART_COUNT" in os.environ))
    dist.destroy_process_group()
"""


@pytest.fixture
def slurm(cluster, program):
    for name in ("munged", "sbatch", "slurmctld", "slurmd"):
        program(name, "install Debian's munge, slurm-client, slurmctld and slurmd")
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # The paths of its sockets must be short.
    (folder / "train.py").write_text(textwrap.dedent(JOB))
    slurm = Slurm(cluster, folder, size=3)
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.close()
        shutil.rmtree(folder)


def status(slurm, job):
    return json.loads(slurm.run("collexport", "status", "--job", job, "--json") or "{}")


def wait_until_all_report(slurm, job):
    def reports():
        return [json.loads(path.read_text()) for path in slurm.folder.glob("recordings/*/report.json")]

    wait_for(lambda: [each for each in reports() if each["ranks_reporting"] == 2], lambda: slurm.log(job))


def test_a_job_has_slurms_id_its_user_and_its_nodes_and_nothing_outlives_scancel(slurm):
    job = slurm.submit(TRAIN, "train.py", "pass", linger_seconds=1000)
    wait_until_all_report(slurm, job)
    report = status(slurm, job)
    assert (report["job"], report["scheduler_job_id"], report["user"]) == ("train.sbatch", job, "root")
    assert [rank["node"] for rank in report["ranks"]] == ["node-a", "node-b"]

    slurm.run("scancel", job)
    assert slurm.wait_for_end(job)["JobState"] == "CANCELLED"

    def left():
        return [command for command in slurm.processes().values() if "python" in command]

    wait_for(lambda: not left(), lambda: f"{left()} to end")
    report = json.loads(slurm.run("collexport", "analyze", "--job", job, "--json"))
    assert (report["state"], report["findings"]) == ("stopped", [])


def test_the_manuals_recipe_with_a_task_for_each_rank_finishes(slurm):
    (recipe,) = re.findall(
        r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs" / "slurm.md").read_text(), re.DOTALL
    )
    (slurm.folder / "recipe.sbatch").write_text(recipe)
    (slurm.folder / "train.py").write_text(textwrap.dedent(JOB).replace("exec(sys.argv[1])", "pass"))
    job = slurm.submit("--nodes=2", "--ntasks-per-node=1", "recipe.sbatch")
    wait_until_all_report(slurm, job)
    (slurm.folder / "stop").touch()
    assert slurm.wait_for_end(job)["JobState"] == "COMPLETED", slurm.log(job)
    assert ": finished, 2 of 2 ranks" in slurm.log(job)


def test_the_verdict_on_a_crash_reaches_the_webhook_although_slurm_kills_the_step(slurm):
    (slurm.folder / "kills-leftovers").touch()
    with slurm.nodes[0].within(Endpoint) as endpoint:
        job = slurm.submit(TRAIN, "train.py", "os.kill(os.getpid(), 9)", webhook=endpoint.url)
        assert slurm.wait_for_end(job)["JobState"] == "FAILED"
    posts = [(post["kind"], post["nodes"], post["scheduler_job_id"]) for post in endpoint.posts]
    assert posts == [("rank_lost", ["node-b"], job)], slurm.log(job)


def test_a_hung_job_is_ended_requeued_without_its_bad_node_and_finishes(slurm):
    job = slurm.submit(REQUEUE, "train.py", "time.sleep(1000)", hang_after_seconds=10)
    about = slurm.wait_for_end(job)
    wanted = {"JobState": "COMPLETED", "Restarts": "1", "ExcNodeList": "node-b", "NodeList": "node-a,node-c"}
    assert wanted.items() <= about.items(), slurm.log(job)
    assert "ending the job on this node, as --stop-on asks: rank 1 (node-b)" in slurm.log(job)
    first, second = (
        json.loads(path.read_text()) for path in sorted(slurm.folder.glob("recordings/*/report.json"))
    )
    assert (first["state"], verdict(first)) == ("stopped", [("hang", [1], "blocked")])
    assert (second["state"], verdict(second)) == ("finished", [])
