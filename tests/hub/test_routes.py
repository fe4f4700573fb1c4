import subprocess
import threading
import time
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from collexport.export import text
from collexport.export.metrics import METRICS
from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.decoding import decode_request
from collexport.protocol.wire import (
    FOLLOW_PATH,
    FROM_HEADER,
    INGEST_PATH,
    LIVENESS_PATH,
    Request,
    clock_id,
    encode_request,
)
from collexport.report import parse_report
from tests.harness import PATIENCE_SECONDS
from tests.hub.feeding import feed, leaving, with_pauses
from tests.simulation import loops
from tests.simulation.probes import batches, job_info
from tests.simulation.ranks import BOOT_NS, play, steps

TOKEN = {"Authorization": "Bearer secret"}
BODY = encode_request(Request(next(batches(play(with_pauses(1))[0], job_info(), BOOT_NS)), 0, None, ""))


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(client, name, **labels):
    (found,) = [s.value for s in samples(client) if s.name == name and labels.items() <= s.labels.items()]
    return found


def test_status_is_the_report_and_follows_its_schema(jobs, client):
    assert client.get("/status").json()["state"] == "starting"
    job, _ = feed(jobs, with_pauses())
    report = client.get("/status").json()
    assert parse_report(report) == job.report
    assert report == job.report.to_dict()
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    for name, record in [
        ("Report", report),
        ("Finding", report["findings"][0]),
        ("RankInfo", report["ranks"][0]),
        ("Steps", report["steps"]),
        ("GroupTraffic", report["traffic"][0]),
    ]:
        assert set(schemas[name]["properties"]) == set(record)
    assert client.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize("path", ["/status", "/metrics", "/trace", "/", "/jobs", "/page.json?job=sim"])
def test_a_reader_is_answered_while_the_analysis_is_busy(jobs, client, path):
    feed(jobs, with_pauses(5))
    is_answered = threading.Event()
    busy = jobs.executor.submit(is_answered.wait, PATIENCE_SECONDS)
    answer = client.get(path)
    is_answered.set()
    assert (answer.status_code, busy.result()) == (200, True)


def test_the_metrics_agree_with_the_report(jobs, client):
    job, _ = feed(jobs, with_pauses())
    (finding,) = job.report.findings
    culprit = {"training_job": "sim", "kind": "straggler", "rank": "2", "node": "node-1", "cause": "gc"}
    assert (
        value(client, "collexport_finding", **culprit)
        == value(client, "collexport_job_state", state="degraded")
        == 1
    )
    assert value(client, "collexport_finding_lost_ratio", **culprit) == finding.lost_fraction
    delay = value(client, "collexport_caused_delay_seconds_total", rank="2", cause="gc")
    assert delay == pytest.approx(finding.lost_seconds, rel=0.01)
    assert value(client, "collexport_wait_seconds_total", rank="0") == pytest.approx(delay, rel=0.05)
    assert value(client, "collexport_wait_seconds_total", rank="2") < 0.05 * delay
    calls = sum(info.collectives for info in job.report.ranks)
    assert (
        value(client, "collexport_collective_duration_seconds_count", operation="ALLREDUCE", group="world")
        == calls
    )
    assert value(client, "collexport_collective_bytes_total") == 4096 * calls
    for name, (_, labels, _) in METRICS.items():
        sample = next(sample for sample in samples(client) if sample.name in (name, f"{name}_sum"))
        assert set(sample.labels) == {"training_job", *labels}


def test_the_metrics_have_the_steps_their_split_and_the_transfers(jobs, client):
    job, _ = feed(jobs, loops.training(loops.all_spend("gc", 0.05), seconds=30))
    steps, (traffic,) = job.report.steps, job.report.traffic
    assert value(client, "collexport_steps_total") == steps.count
    seconds = value(client, "collexport_step_duration_seconds_sum")
    assert seconds / (steps.count - 1) == pytest.approx(steps.seconds, rel=0.01)
    buckets = [value(client, "collexport_step_duration_seconds_bucket", le=le) for le in ("0.1", "0.3")]
    assert buckets == [0, steps.count - 1]
    times = {name: value(client, "collexport_time_seconds_total", activity=name) for name in steps.shares}
    assert sum(times.values()) == pytest.approx(seconds, rel=0.06)
    assert times["gc"] / sum(times.values()) == pytest.approx(1 / 3, abs=0.02)
    bus_bytes = 2 * 3 / 4 * traffic.bytes_per_step * steps.count
    transfer_seconds = value(
        client, "collexport_transfer_seconds_total", operation="ALLREDUCE", group="world"
    )
    assert bus_bytes / transfer_seconds == pytest.approx(traffic.bus_bytes_per_second, rel=0.05)
    assert value(client, "collexport_finding", kind="bottleneck", rank="", node="", cause="gc") == 1
    assert client.get("/jobs").json()["jobs"][0]["lost_fraction"] == job.report.findings[0].lost_fraction


def test_the_count_of_steps_never_falls_when_an_optimizer_takes_over_from_the_rhythm(jobs, client):
    counts = []

    @steps(8)
    def program(rank, step):
        yield from rank.ddp_backward(0.2)
        if step > 25:
            rank.step_optimizer()

    def scrape(batch):
        if batch.source.rank == 0 and jobs.all:
            counts.append(value(client, "collexport_steps_total"))
        return batch

    job, _ = feed(jobs, program, alter=scrape)
    assert counts == sorted(counts)
    assert counts[-1] > job.report.steps.count + 10


def test_findings_with_the_same_labels_are_one_series(jobs, client):
    job, _ = feed(jobs, with_pauses())
    (finding,) = job.report.findings
    findings = (finding, replace(finding, id="another", lost_fraction=0.01))
    job.snapshot = replace(job.snapshot, report=replace(job.report, findings=findings))
    assert value(client, "collexport_finding_lost_ratio") == finding.lost_fraction


def test_the_metrics_have_the_jobs_size_and_the_public_address():
    feed(jobs := Jobs(shared=True, public_url="https://monitor.example"), with_pauses(2))
    client = TestClient(app.application(app.for_readers(jobs)))
    assert value(client, "collexport_world_size") == value(client, "collexport_ranks_reporting") == 4
    assert value(client, "collexport_job_info", public_url="https://monitor.example") == 1


def test_a_failed_login_leaves_a_sentence(jobs):
    refused = TestClient(app.application(app.for_readers(jobs, "read"))).get("/", auth=("me", "wrong"))
    assert refused.headers["Content-Type"].startswith("text/plain")
    assert refused.text.startswith("This hub wants its COLLEXPORT_READ_TOKEN. In a browser, reload")


def test_a_job_that_has_ended_keeps_no_alert_going(jobs, client):
    job, _ = feed(jobs, with_pauses(), alter=leaving("finished", at_seconds=19))
    assert job.report.findings
    assert not [sample for sample in samples(client) if sample.name.startswith("collexport_finding")]


def test_names_from_the_job_stay_text(jobs, client, program):
    name = '<script>a "job"\n\x1b[2J\udcff😀\\'

    def rename(batch):
        groups = [group._replace(label=name) for group in batch.groups]
        pauses = [pause._replace(where=name) for pause in batch.pauses]
        return replace(batch, source=replace(batch.source, node=name), groups=groups, pauses=pauses)

    job, _ = feed(jobs, with_pauses(), job_info(name=name), alter=rename)
    shown = name.replace("\udcff", "\\udcff")
    assert value(client, "collexport_finding", training_job=shown, node=shown) == 1
    assert value(client, "collexport_collective_bytes_total", group=shown) > 0
    assert client.get("/status").json()["findings"][0]["where"] == shown
    assert "\x1b" not in text.full(job.report)
    promtool = program("promtool", "it comes with Prometheus")
    checked = subprocess.run(
        [promtool, "check", "metrics"], input=client.get("/metrics").content, capture_output=True
    )
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, b"", b"")


def test_group_labels_are_bounded(jobs, client):
    @steps(10)
    def program(rank, step):
        yield from rank.ddp_backward(0.1)

    def relabel(batch):
        return replace(
            batch, groups=[g._replace(label=f"{batch.until_ns} {batch.source.rank}") for g in batch.groups]
        )

    feed(jobs, program, alter=relabel)
    labels = {s.labels["group"] for s in samples(client) if "group" in s.labels}
    assert "other" in labels
    assert len(labels) <= 32


def test_two_jobs_of_one_name_are_told_apart(jobs, client):
    first, _ = feed(jobs, with_pauses(2), job_info(launch="one"))
    second, _ = feed(jobs, with_pauses(2), job_info(launch="two"))
    assert client.get("/status").status_code == 409
    assert client.get("/status?job=other").status_code == 404
    assert client.get(f"/status?job={first.run_id}").json()["run_id"] == first.run_id
    assert {s.labels["training_job"] for s in samples(client)} == {"sim", f"sim-{second.run_id}"}


def test_ingest_wants_the_token(jobs, client):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert client.post(INGEST_PATH, content=BODY, headers=headers).status_code == 401
    assert jobs.all == []
    assert client.post(INGEST_PATH, content=BODY, headers=TOKEN).status_code == 200


def test_a_batch_that_is_sent_again_counts_once(jobs, client):
    request = decode_request(BODY)
    batch = replace(request.batch, source=replace(request.batch.source, clock=clock_id()))
    counts = []
    for _ in range(2):
        client.post(INGEST_PATH, content=encode_request(replace(request, batch=batch)), headers=TOKEN)
        jobs.tick(time.monotonic_ns())
        counts.append(jobs.all[0].report.ranks[0].collectives)
    assert counts[0] == counts[1] > 0


def test_readers_show_their_token_as_a_bearer_or_as_a_password(jobs):
    client = TestClient(app.application(app.for_readers(jobs, "read"), app.for_ranks(jobs, "secret")))
    for path in ("/", "/status", "/jobs", "/metrics", "/openapi.json"):
        for headers in ({}, TOKEN, {"Authorization": "Basic !"}):
            refused = client.get(path, headers=headers)
            assert (refused.status_code, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
        assert client.get(path, headers={"Authorization": "Bearer read"}).status_code == 200
        assert client.get(path, auth=("anybody", "read")).status_code == 200
    assert client.get("/healthz").status_code == 200
    for path in (INGEST_PATH, f"{FOLLOW_PATH}?member=a", f"{LIVENESS_PATH}?rank=0&member=a"):
        assert client.post(path, content=BODY, headers={"Authorization": "Bearer read"}).status_code == 401


@pytest.mark.parametrize("headers", [{"X-Forwarded-For": "192.0.2.1"}, {FROM_HEADER: "192.0.2.1:5000"}])
def test_a_hub_without_a_token_refuses_ranks_that_a_proxy_brings_in(jobs, headers):
    client = TestClient(app.application(app.for_ranks(jobs, None)))
    assert client.post(INGEST_PATH, content=BODY, headers=headers).status_code == 403
    assert client.post(INGEST_PATH, content=BODY, headers={FROM_HEADER: "127.0.0.1:5000"}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Host": host}, 200) for host in ["localhost:1", "127.0.0.1", "[::1]:1", "a.localhost", "hub"]),
        *(
            ({"Host": host}, 421)
            for host in ["site.example:1", "localhost.example", "127.0.0.1.example", "["]
        ),
        ({"Host": "site.example", "X-Forwarded-For": "127.0.0.1"}, 421),  # a page may set that one
        ({"Host": "monitor.example", "Via": "1.1 Caddy"}, 200),
        ({"Host": "monitor.example", "Sec-Fetch-Site": "none"}, 200),
    ],
    ids=str,
)
def test_a_hub_on_loopback_answers_to_no_name_that_another_site_could_own(client, headers, status):
    for path in ("/", "/status", "/jobs", "/metrics", "/openapi.json"):
        answer = client.get(path, headers=headers | {"Origin": "http://site.example"})
        assert answer.status_code == status
        assert not [name for name in answer.headers if name.startswith("access-control")]


@pytest.mark.parametrize("options", [{"token": "secret"}, {"is_on_loopback": False}])
def test_a_hub_with_a_read_token_or_beyond_loopback_answers_to_any_name(jobs, options):
    client = TestClient(app.application(app.for_readers(jobs, **options)), "http://monitor.example")
    assert client.get("/status", headers=TOKEN).status_code == 200


def test_a_page_cannot_post_to_a_hub_without_a_token(jobs):
    client = TestClient(app.application(app.for_ranks(jobs, None)))
    for path in (INGEST_PATH, FOLLOW_PATH, LIVENESS_PATH):
        assert client.post(path, content=BODY, headers={"Origin": "http://site.example"}).status_code == 403
    assert jobs.all == []
