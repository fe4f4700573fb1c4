import base64
import logging
import subprocess
import sys
from dataclasses import replace
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from collexport.export import metrics, webhook
from collexport.hub.jobs.registry import Jobs
from tests.harness import free_port, wait_for
from tests.hub.endpoint import SECRET, Endpoint
from tests.hub.feeding import feed, with_pauses
from tests.simulation.probes import job_info


@pytest.fixture(autouse=True)
def _no_pauses_between_tries(monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(webhook, "PACE_SECONDS", 0)


def run_with(url, **options):
    jobs = Jobs(shared=True, webhook=url)
    job, logs = feed(jobs, with_pauses(), **options)
    wait_for(lambda: jobs.notifier.is_idle, "the webhook")
    jobs.tick(job.last_seen_ns)
    return job, logs[0] + [text for _, _, text in job.log.take(0, job.last_seen_ns)]


def test_a_finding_is_posted_once_with_job_rank_node_cause_and_remedy(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with Endpoint() as endpoint:
        job, _ = run_with(endpoint.url.replace("//", "//me:p%40ss@"))
    (post,), ((path, headers),), (finding,) = endpoint.posts, endpoint.requests, job.report.findings
    assert (post["job"], post["ranks"], post["nodes"], post["cause"]) == ("sim", [2], ["node-1"], "gc")
    for words in ("job sim", "rank 2 (node-1)", "garbage collection", "Fix: ", finding.remedy[:30]):
        assert words in post["text"]
    assert endpoint.url.endswith(path)
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_names_become_neither_markup_nor_mentions():
    name = "<!channel> @here <http://x|y> & \x1b[2J\n\udcff"

    def rename(batch):
        return replace(batch, source=replace(batch.source, node=name))

    with Endpoint() as endpoint:
        run_with(endpoint.url, info=job_info(name=name), alter=rename)
    (post,) = endpoint.posts
    assert post["mrkdwn"] is False
    assert not set("<>\x1b") & set(post["text"])
    assert "@here" not in post["text"]
    assert "&lt;http://x|y&gt; &amp; \\x1b[2J\\n\\udcff" in post["text"]


def test_an_endpoint_that_is_busy_for_a_moment_gets_it_again():
    with Endpoint(429, 200) as endpoint:
        _, log = run_with(endpoint.url)
    assert len(endpoint.posts) == 2
    assert not [line for line in log if "webhook" in line]


@pytest.mark.parametrize(
    ("status", "tries", "reason"), [(500, 3, "HTTP 500"), (302, 1, "HTTP 302"), (None, 1, "no answer")]
)
def test_a_failing_endpoint_is_logged_once_and_its_url_never(monkeypatch, caplog, status, tries, reason):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 5 if status else 0.5)
    with Endpoint(status) as endpoint:
        _, log = run_with(endpoint.url)
        wait_for(lambda: len(endpoint.posts) == tries, "the tries")
    (warning,) = {line for line in log if "webhook" in line}
    assert reason in warning
    assert len(caplog.records) == 1
    assert SECRET not in warning + caplog.text


def failures_of_a_post(url):
    hook, failures = webhook.Webhook(url), []
    hook.post(b"{}", failures.append)
    wait_for(lambda: hook.is_idle, "the webhook")
    return failures


@pytest.fixture
def pauses(monkeypatch):
    """The webhook's pauses before each try, on a clock that only they move."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses), time=lambda: 1000.0)
    monkeypatch.setattr(webhook, "time", clock)
    monkeypatch.setattr(webhook, "PACE_SECONDS", 1)
    return pauses


@pytest.mark.parametrize(
    ("retry_after", "seconds"), [("30", 30), (formatdate(1030, usegmt=True), 30), ("0", 1)], ids=str
)
def test_retry_after_is_honoured_however_many_tries_that_takes(pauses, retry_after, seconds):
    with Endpoint(429, 429, 503, 429, 200, retry_after=retry_after) as endpoint:
        assert failures_of_a_post(endpoint.url) == []
    assert pauses == [0] + [seconds] * 4


@pytest.mark.parametrize(("retry_after", "tries"), [("250", 3), ("9" * 400, 2), ("soon", 3)], ids=range(3))
def test_an_endpoint_that_never_has_time_is_given_up(pauses, retry_after, tries):
    with Endpoint(429, retry_after=retry_after) as endpoint:
        assert failures_of_a_post(endpoint.url) == ["HTTP 429"]
    assert len(endpoint.posts) == tries


def test_a_burst_is_posted_once_a_second(pauses):
    with Endpoint() as endpoint:
        hook = webhook.Webhook(endpoint.url)
        for _ in range(3):
            hook.post(b"{}", pytest.fail)
        wait_for(lambda: hook.is_idle, "the webhook")
    assert pauses == [0, 1, 1]


def test_a_post_that_is_lost_is_counted():
    with Endpoint(404) as endpoint:
        feed(jobs := Jobs(shared=True, webhook=endpoint.url), with_pauses())
        wait_for(lambda: jobs.notifier.is_idle, "the webhook")
    assert b'collexport_webhook_posts_dropped_total{training_job="sim"} 1.0' in metrics.render(jobs.views())


def test_no_log_level_shows_the_url_or_where_it_redirects(caplog):
    caplog.set_level(logging.DEBUG)
    with Endpoint(302) as endpoint:
        assert failures_of_a_post(endpoint.url) == ["HTTP 302"]
    assert SECRET not in caplog.text
    assert "elsewhere" not in caplog.text


def test_a_refused_connection_is_reported_in_the_systems_words():
    assert failures_of_a_post(f"http://127.0.0.1:{free_port()}/{SECRET}") == ["Connection refused"]


@pytest.mark.parametrize("prefix", ["http://", ""])
def test_a_url_beyond_loopback_is_posted_through_the_proxy(monkeypatch, prefix):
    with Endpoint() as proxy:
        monkeypatch.setenv("http_proxy", f"{prefix}127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{free_port()}")
        monkeypatch.setenv("no_proxy", "other.invalid")
        assert failures_of_a_post("http://me:pass@chat.invalid/hook") == []
    assert [path for path, _ in proxy.requests] == ["http://chat.invalid/hook"]


def test_the_exporters_import_their_libraries_only_when_they_are_used():
    source = """if True:
        import sys, collexport.export.page.document, collexport.export.spans, collexport.export.webhook
        assert not {"httpx", "jinja2", "opentelemetry"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_hanging_endpoint_holds_up_nothing_and_the_backlog_is_bounded(monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1000)
    monkeypatch.setattr(webhook, "MAX_WAITING", 2)
    with Endpoint(None) as endpoint:
        hook, failures = webhook.Webhook(endpoint.url), []
        hook.post(b"{}", failures.append)
        wait_for(lambda: endpoint.posts, "the first post")
        for _ in range(5):
            hook.post(b"{}", failures.append)
        assert failures == ["it does not keep up"] * 3
