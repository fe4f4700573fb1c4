"""What the job's log and the webhook say about bottlenecks, slowdowns and the end of a run."""

import logging
import re
from dataclasses import replace

import pytest

from collexport.analysis.finding_history import FindingHistory, with_cleared
from collexport.export import webhook
from collexport.hub.jobs.log_relay import JobLog
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.events import SECOND_NS
from tests.harness import wait_for
from tests.hub.endpoint import Endpoint
from tests.hub.feeding import feed, leaving, often, with_pauses
from tests.simulation.loops import all_spend, training
from tests.simulation.watching import Watched

CLOSING = r"this run has made (\d+) steps of (\d+) ms on average: .*?(\d+)% garbage collection.*\."


@pytest.fixture(scope="module")
def slowed():
    """A report with a slowdown."""
    return Watched(training(all_spend("blocked", lambda seconds: 0.05 * (seconds > 12)), seconds=40)).last


def logged(*rounds):
    log = JobLog()
    news = [finding for findings in rounds for finding in log.log_findings(tuple(findings))]
    return [text for _, _, text in log.take(0, 0)], news


def test_of_two_bottlenecks_each_is_announced_and_the_one_that_ends_is_cleared(monkeypatch):
    monkeypatch.setattr(webhook, "PACE_SECONDS", 0)
    loading = all_spend("data_loading", lambda seconds: 0.08 * (seconds < 35))
    with Endpoint() as endpoint:
        jobs = Jobs(shared=True, webhook=endpoint.url)
        program = training(loading, all_spend("gc", 0.08), seconds=70, step_seconds=0.2)
        job, logs = feed(jobs, program, sample_seconds=often)
        wait_for(lambda: jobs.notifier.is_idle, "the webhook")
    *appeared, cleared = logs[0]
    assert sorted(text.split(" for ")[0] for text in appeared) == [
        "all ranks collect Python garbage",
        "all ranks wait",
    ]
    assert cleared == "cleared: the bottleneck (data loading) is over."
    posted = sorted((post["kind"], post["cause"], post["ranks"]) for post in endpoint.posts)
    assert posted == [("bottleneck", "data_loading", []), ("bottleneck", "gc", [])]
    assert [finding.cause for finding in job.report.findings] == ["gc"]
    assert [finding.cause for finding in job.snapshot.lost_time.findings.cleared()] == ["data_loading"]


def test_a_slowdown_is_announced_again_once_for_each_new_cause_and_clears_once(slowed):
    (found,) = slowed.findings
    causes = ["unknown", "blocked", "unknown", "blocked", "gc", "blocked"]
    texts, news = logged(*([replace(found, cause=cause)] for cause in causes), [])
    assert [finding.cause for finding in news] == ["unknown", "blocked", "gc"]
    assert texts[3:] == [f"cleared: the slowdown since step {found.evidence['step']} is over."]


def test_a_slowdown_that_makes_way_for_another_finding_is_not_simply_called_over(slowed):
    texts, _ = logged(slowed.findings, [replace(slowed.findings[0], id="other", kind="bottleneck")])
    assert texts[1].endswith(" is over, or another finding now explains it.")


def test_a_slowdown_that_returns_and_changes_its_cause_is_not_also_listed_as_over(slowed):
    (first,), history = slowed.findings, FindingHistory()
    for findings in ([first], [], [replace(first, id="second")], [replace(first, id="second", cause="gc")]):
        history.add(report := replace(slowed, findings=tuple(findings)))
    assert with_cleared(report, history.cleared()) == report


@pytest.mark.parametrize("outcome", ["finished", "stopped", "failed"])
def test_the_reply_to_a_farewell_has_the_closing_summary_once(jobs, outcome):
    job, logs = feed(jobs, training(all_spend("gc", 0.05), seconds=8), alter=leaving(outcome, 6))
    (summary,), *others = logs
    count, milliseconds, percent = map(int, re.fullmatch(CLOSING, summary).groups())
    assert (count, others) == (job.report.steps.count, [[], [], []])
    assert (milliseconds, percent) == pytest.approx((152, 33), rel=0.05)
    assert job.follow_response("", True, job.last_seen_ns).messages == []


def test_the_last_rank_to_leave_logs_it_if_rank_0_has_only_switched_monitoring_off(jobs):
    def alter(batch):
        return leaving("finished" if batch.source.rank else "disabled", 6)(batch)

    _, logs = feed(jobs, training(seconds=8), alter=alter)
    assert list(map(len, logs)) == [0, 0, 0, 1]


def test_in_a_large_job_the_summary_has_the_last_steps(jobs, monkeypatch):
    monkeypatch.setattr("collexport.hub.jobs.job.FEW_RANKS", 2)
    job, logs = feed(jobs, training(seconds=8), alter=leaving("finished", 6))
    assert logs[0][0].startswith(f"this run has made {job.report.steps.count} steps")


def test_run_gets_the_summary_of_a_job_that_was_killed_and_counted_no_steps_itself(jobs):
    job, _ = feed(jobs, with_pauses(5, culprit=None))
    assert job.follow_response("", True, job.last_seen_ns).messages == []
    job.mark_all_gone(job.last_seen_ns)
    jobs.tick(now_ns := job.last_seen_ns + 5 * SECOND_NS)
    ((id, level, summary),) = job.follow_response("", True, now_ns).messages
    assert (level, summary.startswith("this run has made about 4")) == (logging.INFO, True)
    assert job.follow_response(id, True, now_ns).is_settled


def test_a_job_without_steps_has_no_summary(jobs):
    _, logs = feed(jobs, training(seconds=8, step_seconds=5), alter=leaving("finished", 6))
    assert logs == [[]] * 4
