"""The agent of a node that does not have the hub: what it sees of its ranks, and what may happen to it."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.faults.steady import assert_unharmed, start_steady, wait_for_ranks
from tests.harness import verdict, wait_for
from tests.system.stuck import PRELUDE, line_of

pytestmark = [pytest.mark.job, pytest.mark.parallel]

AGENT = b"collexport.agent"
# PR_CAPBSET_DROP and CAP_SYS_PTRACE: what the rank starts has fewer rights than it has, even as root.
WITHOUT_PTRACE = "        import ctypes; ctypes.CDLL(None).prctl(24, 19, 0, 0, 0)"


@pytest.fixture
def nodes(cluster):
    return cluster.add(), cluster.add(clock_seconds=1000)


@pytest.fixture
def run(launch, nodes):
    """Rank 0 is on the hub's node, and ranks 1 and 2 are on the other."""

    def run(source, before="", **options):
        return launch(
            before + PRELUDE + source,
            on=[nodes[0], nodes[1], nodes[1]],
            **{"hang_after_seconds": 4} | options,
        )

    return run


def first_finding(job, kind, condition=lambda finding: True):
    report = job.wait_for_status(lambda report: any(map(condition, report["findings"])))
    assert [found[:2] for found in verdict(report)] == [(kind, [2])], report["findings"]
    return report["findings"][0] | {"state": report["state"]}


@pytest.mark.parametrize(
    ("ending", "code"), [("os.kill(os.getpid(), signal.SIGKILL)", -9), ("os._exit(3)", 3), ("os.abort()", -6)]
)
def test_a_far_rank_that_dies_is_named_with_its_exit_code_and_its_last_call(run, ending, code):
    job = run(f"""
        steps(5)
        dist.barrier()  # LAST
        if rank == 2:
            {ending}
        steps(1)
    """, linger_seconds=60)  # fmt: skip
    finding = first_finding(job, "rank_lost")
    assert (finding["nodes"], finding["evidence"]["exit_code"]) == (["node-b"], code)
    assert line_of(job, "LAST") in finding["evidence"]["last_call"]["2"]
    job.wait()
    wait_for(lambda: not job.pids(AGENT), "the agent to end")


def test_a_mismatch_on_the_far_node_is_found_although_its_rank_dies_at_once(run):
    job = run("""
        steps(5)
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32), async_op=True)
        if rank == 2:
            os._exit(1)
        until("never")
    """)
    report = job.wait_for_status(lambda report: report["state"] == "failed")
    assert ("mismatch", [2], "unknown") in verdict(report)


@pytest.mark.parametrize(
    ("call", "function", "state"),
    [
        ("ctypes.PyDLL(None).sleep(1000)", "nanosleep", "hung"),
        ("re.match('(a*)*b', 'a' * 60)", "sre_", "degraded"),
    ],
    ids=["asleep", "computing"],
)
def test_a_far_rank_that_holds_the_gil_is_named_with_its_line_and_its_c_call(run, call, function, state):
    job = run(f"""
        import re
        steps(5)
        if rank == 2:
            {call}  # HOLDS
        steps(1)
    """)
    finding = first_finding(job, "hang", lambda finding: "with the GIL held" in finding["summary"])
    assert (finding["where"].startswith(line_of(job, "HOLDS")), finding["state"]) == (True, state)
    stack = next(stack for stack in finding["evidence"]["stacks"] if stack.get("from_outside"))
    assert (stack["thread"], function in " ".join(stack["frames"])) == ("MainThread", True)


def test_where_ptrace_is_not_allowed_the_ranks_own_stack_stays_and_the_report_says_why(run):
    job = run("""
        steps(5)
        if rank == 2:
            until("never")  # STAYS
        steps(1)
    """, before=WITHOUT_PTRACE)  # fmt: skip
    why = "rank 2: no stack from outside, as ptrace is not allowed here"
    finding = first_finding(
        job, "hang", lambda found: any(why in line for line in found["evidence"]["details"])
    )
    assert line_of(job, "STAYS") in " ".join(finding["evidence"]["stacks"][0]["frames"])


@pytest.mark.usefixtures("capture")
def test_an_agent_that_is_killed_or_stopped_harms_nothing_and_is_started_again(start, launch, nodes):
    job = start_steady(lambda *arguments, ranks, **options: launch(*arguments, on=nodes, **options))
    run_id = wait_for_ranks(job, "healthy")["run_id"]
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL):
        (agent,) = wait_for(lambda: pids if len(pids := job.pids(AGENT)) == 1 else None, "one agent")
        kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent}/status").read_text())[1])
        assert kilobytes < 60_000
        os.kill(agent, number)
        wait_for(lambda agent=agent: job.pids(AGENT) not in ([], [agent]), "another agent")
        calls = job.wait_for_status(bool)["ranks"][1]["collectives"]
        report = wait_for_ranks(job, "healthy", lambda r, n=calls: r["ranks"][1]["collectives"] > n + 50)
        assert (report["run_id"], report["ranks"][1]["dropped"]) == (run_id, 0)
    assert_unharmed(start, job)
    wait_for(lambda: not job.pids(AGENT), "the agent to end")
    assert job.said() == []


def test_the_far_node_follows_a_hub_that_is_stopped_and_then_replaced(start, launch, nodes):
    job = start_steady(lambda *arguments, ranks, **options: launch(*arguments, on=nodes, **options))
    run_id = wait_for_ranks(job, "healthy")["run_id"]
    os.kill(job.hub_pid(), signal.SIGSTOP)
    wait_for_ranks(job, "unknown", lambda report: "takes no events" in report["summary"])
    os.kill(job.hub_pid(), signal.SIGCONT)
    assert wait_for_ranks(job, "healthy")["run_id"] == run_id

    (agent,) = job.pids(AGENT)
    os.kill(job.hub_pid(), signal.SIGKILL)
    wait_for_ranks(job, "healthy", lambda report: report["run_id"] != run_id)
    wait_for(lambda: agent not in job.pids(AGENT), "the earlier hub's agent to end")
    assert_unharmed(start, job)
    wait_for(lambda: not job.pids(AGENT), "the agent to end")


def test_an_agent_that_is_stopped_as_its_ranks_are_killed_still_reports_that_and_ends(run):
    job = run("        until('never')\n", hang_after_seconds=600)
    job.wait_for_status(lambda report: report["ranks_reporting"] == 3)
    os.kill(job.pids(AGENT)[0], signal.SIGSTOP)
    for process in job.processes[1:]:
        process.kill()
    job.wait_for_status(lambda report: report["state"] == "failed")
    wait_for(lambda: not job.pids(AGENT), "the agent to end")


def test_ranks_that_cannot_replace_their_killed_agent_do_not_report_and_are_lost_only_once_they_die(run):
    job = run("""
        steps(5)
        until("never")
    """, hang_after_seconds=600)  # fmt: skip
    job.wait_for_status(lambda report: [rank["collectives"] for rank in report["ranks"]] == [5] * 3)
    (agent,) = job.pids(AGENT)
    for process in job.processes[1:]:
        process.send_signal(signal.SIGSTOP)
    os.kill(agent, signal.SIGKILL)
    report = job.wait_for_status(lambda report: report["ranks_reporting"] == 1)
    assert (report["state"], report["findings"]) == ("unknown", [])
    for process in job.processes[1:]:
        process.kill()
    job.wait_for_status(lambda report: report["state"] == "failed")


def test_no_rank_has_a_connection_of_its_own_to_the_hub_and_the_agent_keeps_to_the_jobs_cores(run, nodes):
    job = run(
        "        until('never')\n", wrapper=("taskset", "-c", str(core := max(os.sched_getaffinity(0))))
    )
    job.wait_for_status(lambda report: report["ranks_reporting"] == 3)
    (agent,) = job.pids(AGENT)
    to_hub = [line for line in nodes[0].shell("ss -Htnp").splitlines() if f"pid={job.hub_pid()}," in line]
    assert [nodes[1].address in line for line in to_hub].count(True) == 1
    assert os.sched_getaffinity(agent) == {core}
