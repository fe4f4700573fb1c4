"""Whatever one rank sends, the hub goes on, and no other job notices."""

import json
import time
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.counters import Traffic
from collexport.analysis.inputs import BatchReceived
from collexport.hub.api import app, validation
from collexport.hub.api.limits import Refused
from collexport.hub.jobs.registry import Jobs
from collexport.hub.summing import controller
from collexport.protocol.events import SECOND_NS, Event
from collexport.protocol.wire import INGEST_PATH, clock_id
from collexport.recording.recorder import Archive
from tests.hub.bodies import NOW_NS, body, call, header
from tests.hub.feeding import feed, with_pauses
from tests.hub.test_routes import TOKEN, value
from tests.simulation.ranks import BOOT_NS
from tests.summing.test_busy_jobs import hanging

NUMBERS = st.sampled_from([-(2**63), -(2**60), -2, -1, 0, 1, 2, 13, 2**31, 2**60, 2**63 - 1])
VALUES = NUMBERS | st.sampled_from(
    [None, True, 0.5, 1e308, float("nan"), 2**64, "", "\udcff\n", [], [[]], {}]
)


def places_in(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from places_in(item)


@st.composite
def damaged_bodies(draw):
    """Three rounds of a job's two ranks, with one kind of damage in each of rank 1's batches."""
    place, junk = draw(st.integers(0, len(list(places_in(header()))) - 1)), draw(VALUES)
    field, number = draw(st.sampled_from(Event._fields)), draw(NUMBERS)
    at, noise = draw(st.integers(0, len(body(header(), call())))), draw(st.binary(max_size=8))
    damage, bodies = draw(st.sampled_from(["header"] * 3 + ["event"] * 2 + ["bytes", "end"])), []
    for step in range(3):
        for rank in (0, 1):
            source, until_ns = {"rank": rank, "clock": clock_id()}, NOW_NS + step * SECOND_NS
            made = header(source=source, position=2 * step, until_ns=until_ns) | {"sent_ns": until_ns}
            if rank and damage == "header":
                tree, key = list(places_in(made))[place]
                tree[key] = junk
            events = call(step, until_ns - 2000)
            if rank and damage == "event":
                events = [event._replace(**{field: number}) for event in events]
            whole = body(made, events)
            cut = {"bytes": whole[:at] + noise + whole[at + len(noise) :], "end": whole[:at]}
            bodies.append(cut.get(damage, whole) if rank else whole)
    return bodies


def view_of(client, job):
    """All that readers see of it, but for what the time changes."""
    report = client.get(f"/status?job={job.run_id}").json()
    lines = client.get("/metrics").text.splitlines()
    own = [line for line in lines if f'training_job="{job.label}"' in line and "silence" not in line]
    return report | {"generated_at": None}, own


@pytest.mark.parametrize("is_abridged", [False, True], ids=["whole", "abridged"])
def test_a_damaged_batch_is_refused_or_taken_and_disturbs_no_other_job(is_abridged):
    jobs = Jobs(shared=True)
    client = TestClient(app.application(app.for_readers(jobs)))
    other, _ = feed(jobs, with_pauses())
    now_ns = other.last_seen_ns + SECOND_NS // 100
    jobs.tick(now_ns)
    before, outcomes = view_of(client, other), set()

    @settings(derandomize=True, deadline=None, max_examples=120, database=None)
    @given(damaged_bodies())
    def check(bodies):
        jobs.all[:] = [other]
        for each in bodies:
            try:
                request = validation.read_request(each)
                if is_abridged:
                    places = range(length := len(request.batch.columns[0]))
                    request = replace(request, batch=replace(request.batch, places=places, length=length))
                json.dumps(vars(jobs.reply(jobs.receive(request, now_ns), request, now_ns)), allow_nan=False)
                outcomes.add(200)
            except Refused as refusal:
                outcomes.add(refusal.status)
        jobs.tick(now_ns)
        for path in [
            "/jobs",
            *(f"/{route}?job={job.run_id}" for job in jobs.all[1:] for route in ("", "status")),
        ]:
            assert client.get(path).status_code == 200
        assert view_of(client, other) == before

    check()
    assert before[0]["findings"]
    assert before[1]
    assert outcomes - {413} == {200, 400}


@pytest.mark.parametrize("calls", [1, validation.FEW_EVENTS])
@pytest.mark.parametrize(
    ("batch", "event", "problem"),
    [
        ({"job": {"window_seconds": 0}}, {}, "the window"),
        ({"gc_collections": [1]}, {}, "a generation"),
        ({"groups": [[1, "key", "world", [0, 2]]]}, {}, "a group has a rank outside"),
        ({"dropped": -1}, {}, "a count"),
        ({}, {"phase": -1}, "a negative phase"),
        ({}, {"time_ns": 2**62}, "an event's time"),
        ({}, {"peer": 2}, "a peer outside"),
        ({}, {"operation": 99}, "an unknown operation"),
    ],
)
def test_what_no_rank_could_have_sent_reaches_no_job(jobs, client, calls, batch, event, problem):
    events = [*call() * calls, call()[0]._replace(**event)]
    refused = client.post(INGEST_PATH, content=body(header(**batch), events), headers=TOKEN)
    assert (refused.status_code, problem in refused.text, jobs.all) == (400, True, [])


def test_unknown_flags_and_phases_and_times_out_of_order_do_no_harm(jobs, client):
    new_phase = Event(*[77] * len(Event._fields))._replace(time_ns=NOW_NS - 5000)
    events = [*call(0, operation=0, flags=2**20 + 1), new_phase, *call(1, NOW_NS - 9000)]
    content = body(header(source={"clock": clock_id()}), events)
    assert new_phase in validation.read_request(content).batch.events()
    assert client.post(INGEST_PATH, content=content, headers=TOKEN).status_code == 200
    jobs.tick(time.monotonic_ns())
    for operation in ("OTHER", "ALLREDUCE"):
        assert value(client, "collexport_collective_duration_seconds_count", operation=operation) == 1
    assert jobs.all[0].log.is_empty


def choking_on(monkeypatch, rank, after_seconds=0):
    take = Analyzer._apply

    def choke(self, news):
        batch = news.batch if isinstance(news, BatchReceived) else None
        is_bad = batch and batch.source.rank == rank and len(batch.columns[0])
        if is_bad and batch.until_ns > BOOT_NS + after_seconds * SECOND_NS:
            raise KeyError("planted")
        take(self, news)

    monkeypatch.setattr(Analyzer, "_apply", choke)


def test_a_batch_that_the_analysis_cannot_take_costs_those_placed_with_it_nothing(monkeypatch):
    whole, _ = feed(Jobs(True), with_pauses(10, culprit=None))
    choking_on(monkeypatch, rank=1, after_seconds=5)
    job, logs = feed(Jobs(True), with_pauses(10, culprit=None))
    assert [job.report.ranks[rank] == whole.report.ranks[rank] for rank in range(4)] == [1, 0, 1, 1]
    assert (job.report.state, job.report.findings, job.report.ranks[1].dropped > 0) == ("unknown", (), True)
    (line,) = logs[0]
    assert line.startswith("internal error in the hub, at a batch of rank 1")


def test_a_rank_whose_batches_cannot_be_taken_is_not_blamed_for_anothers_hang(monkeypatch):
    choking_on(monkeypatch, rank=1)
    job, _ = feed(Jobs(True), hanging, until_ns=BOOT_NS + 70 * SECOND_NS)
    assert [(finding.kind, finding.ranks) for finding in job.report.findings] == [("hang", (2,))]


def test_an_analysis_that_keeps_failing_leaves_no_healthy_report_standing(jobs, monkeypatch):
    job, _ = feed(jobs, with_pauses(10, culprit=None))
    assert job.report.state == "healthy"
    monkeypatch.setattr(controller.Summing, "advance", lambda *_: 1 / 0)
    jobs.tick(job.last_seen_ns)
    assert job.report.state == "unknown"


def test_one_jobs_broken_totals_do_not_spoil_the_scrape(jobs, client):
    other, _ = feed(jobs, with_pauses(2))
    before = view_of(client, other)
    broken = jobs.receive(validation.read_request(body(header())), other.last_seen_ns)
    broken.analyzer.counters.traffic[99, "world"] = Traffic()
    jobs.tick(other.last_seen_ns + SECOND_NS // 100)
    assert view_of(client, other) == before
    assert "internal error" in broken.log.take(0, 0)[0][2]


def test_a_recording_is_readable_by_its_owner_only(tmp_path):
    jobs = Jobs(shared=False, archive=Archive(tmp_path, 10**8, ""))
    job, _ = feed(jobs, with_pauses(2))
    jobs.close()
    job.recorder.join(60)
    paths = [job.recorder.path, *job.recorder.path.iterdir()]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700] + [0o600] * 6
