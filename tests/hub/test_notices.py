"""What the webhook is told about a job's state. The reports are scripted, whatever leads to such a state."""

from dataclasses import replace

import pytest

from collexport.export import webhook
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.events import SECOND_NS
from collexport.report import Finding
from tests.harness import wait_for
from tests.hub.endpoint import Endpoint
from tests.hub.test_many_jobs import launch


def finding(kind, ranks=(), nodes=()):
    alike = {"since": "", "lost_seconds": 1, "lost_fraction": 0.5, "where": None, "evidence": {}}
    return Finding(
        id=kind, kind=kind, ranks=ranks, nodes=nodes, cause="unknown", summary="", remedy="", **alike
    )


@pytest.fixture
def posts_of(monkeypatch):
    """Each phase has its length in seconds, the state, whether the ranks are heard, and any findings."""
    monkeypatch.setattr(webhook, "PACE_SECONDS", 0)

    def posts_of(*phases, outcome=None):
        with Endpoint() as endpoint:
            jobs = Jobs(shared=True, webhook=endpoint.url, public_url="https://monitor.example/hub")
            job = launch(jobs, "one", outcome)
            snapshot, now_ns = job.snapshot, job.last_seen_ns
            for seconds, state, is_heard, *findings in phases:
                report = replace(snapshot.report, state=state, summary="why", findings=tuple(findings))
                job.analyzer.tick = lambda _, report=report: replace(snapshot, report=report)
                for _ in range(seconds):
                    now_ns += SECOND_NS
                    job.last_seen_ns = now_ns if is_heard else job.last_seen_ns
                    jobs.tick(now_ns)
            wait_for(lambda: jobs.notifier.is_idle, "the webhook")
        return endpoint.posts

    return posts_of


def kinds(posts):
    return [post["kind"] for post in posts]


def test_a_failure_without_a_finding_is_posted_once_with_a_findings_fields(posts_of):
    slow = finding("straggler", (1,), ("a",))
    first, post = posts_of((5, "degraded", True, slow), (200, "failed", False, slow))
    assert (post["kind"], post["state"], post["summary"], post["ranks"]) == (
        "job_failed",
        "failed",
        "why",
        [],
    )
    assert post.keys() == first.keys()
    assert post["page"] == post["text"].splitlines()[-1] == "https://monitor.example/hub/?job=sim"


@pytest.mark.parametrize("kind", ["hang", "mismatch", "rank_lost"])
def test_a_failure_that_a_finding_explains_is_one_post(posts_of, kind):
    assert kinds(posts_of((5, "hung", True, finding(kind)), (200, "failed", False, finding(kind)))) == [kind]


def test_a_job_that_is_cut_off_is_silent_once_each_time_and_not_also_unknown(posts_of):
    assert posts_of((60, "unknown", False)) == []
    phases = [(1000, "unknown", False), (5, "healthy", True), (100, "unknown", False)]
    assert kinds(posts_of(*phases)) == ["job_silent"] * 2


def test_a_job_that_stays_unknown_is_posted_once_in_its_life(posts_of):
    assert posts_of((290, "unknown", True), (1, "healthy", True), (290, "unknown", True)) == []
    (post,) = posts_of((1000, "unknown", True), (1, "healthy", True), (1000, "unknown", True))
    assert (post["kind"], "The job may be fine" in post["text"]) == ("job_unknown", True)


@pytest.mark.parametrize(
    ("outcome", "state"), [(None, "stopped"), (None, "finished"), ("disabled", "unknown")]
)
def test_an_orderly_end_is_no_news(posts_of, outcome, state):
    assert posts_of((400, state, False), outcome=outcome) == []


@pytest.mark.parametrize("state", ["hung", "failed"])
def test_a_long_wait_is_posted_again_when_it_has_stopped_the_job(posts_of, state):
    hang = finding("hang", (3,), ("",))
    posts = posts_of((100, "degraded", True, hang), (100, state, True, hang))
    assert [post["text"].splitlines()[0].partition("): ")[2] for post in posts] == [
        "long wait, rank 3",
        "hang, rank 3",
    ]


def test_a_hang_is_not_posted_again_because_its_job_was_unknown_for_a_moment(posts_of):
    phases = [(5, state, True, finding("hang")) for state in ("hung", "unknown", "failed")]
    assert kinds(posts_of(*phases)) == ["hang"]
