"""A job's own hub keeps to its CPU budget. Its CPU time here is a fixed price for each analysed event."""

import re
from dataclasses import replace

import pytest

from collexport.analysis.stragglers.graph.ingest import RankIngest
from collexport.hub.jobs.cpu_meter import CpuMeter
from collexport.hub.jobs.registry import Jobs
from collexport.hub.summing.budget import CpuBudget
from collexport.protocol.events import SECOND_NS
from collexport.recording.recorder import Archive
from collexport.recording.replay import replay
from collexport.recording.runs import Run
from tests.hub.feeding import feed
from tests.simulation import faults, shapes
from tests.simulation.probes import job_info
from tests.simulation.ranks import BOOT_NS
from tests.summing.test_busy_jobs import sums

SCALE = 0.3  # two ranks then make about 700 events a second
EVENT_NS = 600_000  # so a full analysis takes about 40% of a core


class MeteredJobs(Jobs):
    def __init__(self, monkeypatch, budget, archive=None):
        super().__init__(False, archive, cpu_meter=CpuMeter(budget, lambda: self.cpu_ns))
        self.cpu_ns, self.history = 0, {}
        apply = RankIngest._apply

        def charged(*arguments, **keywords):
            self.cpu_ns += EVENT_NS
            return apply(*arguments, **keywords)

        monkeypatch.setattr(RankIngest, "_apply", charged)

    def tick(self, now_ns):
        super().tick(now_ns)
        self.history[(now_ns - BOOT_NS) // SECOND_NS] = self.cpu_ns, self.all[0].report

    def first(self, condition):
        return next(second for second, (_, report) in self.history.items() if condition(report))


def run(jobs, fault, seconds, **how):
    return feed(jobs, shapes.fsdp(fault, seconds, SCALE), job_info(size=2), **how)


def test_it_analyses_less_and_says_so_but_counts_every_call(monkeypatch, tmp_path):
    jobs = MeteredJobs(monkeypatch, 0.1, Archive(tmp_path, 10**8, "url"))
    job, logs = run(jobs, faults.nothing, 150)
    assert 0.05 < (jobs.history[145][0] - jobs.history[25][0]) / (120 * SECOND_NS) < 0.12
    assert {report.state for second, (_, report) in jobs.history.items() if second > 10} == {"healthy"}
    assert "COLLEXPORT_CPU_BUDGET, 10% of a core" in job.report.notes[0]
    assert sum("COLLEXPORT_CPU_BUDGET" in line for line in logs[0]) == 1
    assert sum(sums(jobs, "collexport_cpu_seconds").values()) == jobs.cpu_ns / SECOND_NS
    jobs.close()
    replayed = replay(Run(job.recorder.path))
    assert (replayed.notes[:1], replayed.steps) == (job.report.notes, job.report.steps)

    whole, _ = run(MeteredJobs(monkeypatch, 1), faults.nothing, 150)
    assert (whole.report.notes, whole.report.ranks) == ((), job.report.ranks)
    usual, usual_bytes = whole.report.steps, [each.bytes_per_step for each in whole.report.traffic]
    for _, report in [jobs.history[second] for second in range(20, 150, 5)]:
        assert report.steps.seconds == pytest.approx(usual.seconds, rel=0.03)
        assert report.steps.shares == pytest.approx(usual.shares, abs=0.05)
        assert [each.bytes_per_step for each in report.traffic] == pytest.approx(usual_bytes, rel=0.05)


@pytest.mark.parametrize("since", [0, 14, 23, 41, 58])
def test_a_new_straggler_does_not_wait_for_the_next_slice(monkeypatch, since):
    fault = faults.during(lambda seconds: seconds > since, faults.collects(1, seconds=0.05, every=5))
    job, _ = run(jobs := MeteredJobs(monkeypatch, 0.1), fault, since + 25)
    assert since <= jobs.first(lambda report: report.findings) <= since + 15
    assert [(finding.ranks, finding.cause) for finding in job.report.findings] == [((1,), "gc")]


def test_a_change_that_the_budget_cannot_look_into_is_not_healthy(monkeypatch):
    monkeypatch.setattr(CpuBudget, "_can_borrow", False)
    fault = faults.during(lambda seconds: seconds > 16, faults.collects(1, seconds=0.05, every=5))
    run(jobs := MeteredJobs(monkeypatch, 0.1), fault, 26)
    states = [jobs.history[second][1].state for second in (15, 25)]
    assert (states, "raise COLLEXPORT_CPU_BUDGET" in jobs.history[25][1].summary) == (
        ["healthy", "unknown"],
        True,
    )


def test_pauses_on_all_ranks_in_turn_do_not_wait_for_the_next_slice_either(monkeypatch):
    def fault(rank, step):
        if rank.seconds > 20 and step % 4 == 2 * rank.rank:
            rank.collect(0.06)

    job, _ = run(jobs := MeteredJobs(monkeypatch, 0.1), fault, 45)
    assert 20 <= jobs.first(lambda report: report.findings) <= 35
    assert [(finding.ranks, finding.cause) for finding in job.report.findings] == [((), "gc")]


@pytest.mark.parametrize(("until", "expected"), [(1000, {"bottleneck"}), (14, set())])
def test_a_loss_on_all_ranks_is_followed_until_it_is_known_whether_it_lasts(monkeypatch, until, expected):
    fault = faults.during(lambda seconds: seconds < until, faults.spends("gc", 0.015, 0, 1))
    job, _ = run(jobs := MeteredJobs(monkeypatch, 0.1), fault, 40)
    assert {finding.kind for _, report in jobs.history.values() for finding in report.findings} == expected
    assert job.report.state == ("degraded" if expected else "healthy")


def test_a_job_that_stops_in_a_pause_is_doubted_and_found_hung_on_time(monkeypatch):
    fault = faults.during(lambda seconds: seconds > 20, faults.sleeps(1000, 1))
    doubted, hung = {}, {}
    for budget in (0.1, 1):
        job, _ = run(jobs := MeteredJobs(monkeypatch, budget), fault, 21, until_ns=BOOT_NS + 85 * SECOND_NS)
        doubted[budget] = jobs.first(lambda report: report.state == "unknown")
        hung[budget] = jobs.first(lambda report: report.state == "hung"), job.report.findings[0].ranks
        assert bool(jobs.history[20][1].notes) == (budget < 1)
    assert hung[0.1] == hung[1]
    assert doubted[0.1] <= doubted[1] + 2  # a pause skips whole seconds


@pytest.mark.parametrize(("scale", "lines"), [(0.1, 1), (1, 0)])
def test_python_capture_gets_one_line_where_its_cost_matters(scale, lines):
    def alter(batch):
        return replace(batch, capture_problem="there is no compiler. Install g++.")

    _, logs = feed(Jobs(False), shapes.fsdp(faults.nothing, 16, scale), job_info(size=2), alter=alter)
    said = [line for log in logs for line in log if "in Python" in line]
    assert len(said) == lines
    assert all(re.search("about [12]% of a core", line) and line.endswith("Install g++.") for line in said)
