"""What a shared hub shows of jobs that come, go and fall silent."""

from dataclasses import replace

import pytest

from collexport.hub.api import limits
from collexport.hub.api.limits import Refused
from collexport.protocol.events import SECOND_NS
from collexport.protocol.wire import Request
from tests.hub.feeding import feed, leaving, see_exit, with_pauses
from tests.hub.test_routes import samples, value
from tests.simulation.probes import batches, job_info
from tests.simulation.ranks import BOOT_NS, play


def launch(jobs, name, outcome=None, seconds=3):
    def alter(batch):
        batch = replace(batch, source=replace(batch.source, member=f"{name} {batch.source.member}"))
        return leaving(outcome, seconds - 1)(batch) if outcome else batch

    return feed(jobs, with_pauses(seconds), job_info(launch=name), alter=alter)[0]


def labels(client):
    return {sample.labels["training_job"] for sample in samples(client)}


def later(jobs, job, seconds):
    jobs.tick(job.last_seen_ns + seconds * SECOND_NS)


def test_a_job_keeps_its_label_when_its_namesake_ends(jobs, client):
    first, second = launch(jobs, "one"), launch(jobs, "two")
    for rank in first.ranks:
        see_exit(jobs, first, rank, first.last_seen_ns, got_sigterm=True)
    later(jobs, first, 2)
    assert value(client, "collexport_job_state", training_job="sim", state="stopped") == 1
    assert labels(client) == {"sim", f"sim-{second.run_id}"}
    assert client.get(f"/status?job=sim-{second.run_id}").json()["run_id"] == second.run_id

    third = launch(jobs, "three")
    assert (third.label, second.label) == ("sim", f"sim-{second.run_id}")
    assert labels(client) == {third.label, second.label}
    assert [job["run_id"] for job in client.get("/jobs").json()["jobs"]] == [j.run_id for j in jobs.all]


def test_a_failure_stays_in_the_metrics_although_the_job_is_restarted_at_once(jobs, client):
    first = launch(jobs, "one")
    for rank, apart_ns in [(3, 0), (0, 10**8), (1, 10**8), (2, 10**8)]:
        see_exit(jobs, first, rank, first.last_seen_ns + apart_ns, got_sigterm=rank != 3)
    assert launch(jobs, "two").label == "sim"
    later(jobs, first, 4)
    assert value(client, "collexport_finding", kind="rank_lost", training_job=f"sim-{first.run_id}") == 1
    later(jobs, first, 121)
    assert labels(client) == {"sim"}


def test_a_finished_job_goes_after_minutes(jobs, client):
    job = launch(jobs, "one", "finished")
    later(jobs, job, 290)
    assert value(client, "collexport_job_state", state="finished") == 1
    later(jobs, job, 310)
    assert (labels(client), client.get("/jobs").json()) == (set(), {"jobs": []})


def test_a_silent_job_stays_and_is_not_healthy(jobs, client):
    job, _ = feed(jobs, with_pauses(10, culprit=None))
    assert job.report.state == "healthy"
    later(jobs, job, 1800)
    (listed,) = client.get("/jobs").json()["jobs"]
    assert (listed["state"], listed["ranks_reporting"], listed["silence_seconds"]) == ("unknown", 0, 1800)
    assert value(client, "collexport_silence_seconds") == 1800


def test_what_slowed_a_job_before_it_fell_silent_does_not_alert_for_ever(jobs, client):
    job = launch(jobs, "one", seconds=20)
    later(jobs, job, 30)
    assert value(client, "collexport_finding") == 1
    later(jobs, job, 400)
    assert "collexport_finding" not in {sample.name for sample in samples(client)}


def test_a_job_that_switches_monitoring_off_has_not_fallen_silent(jobs, client):
    later(jobs, launch(jobs, "one", "disabled"), 100)
    assert labels(client) == set()


def test_a_full_hub_makes_room_only_by_forgetting_what_is_over(jobs, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", limits.JOBS._replace(most=2))
    live, _ = launch(jobs, "one"), launch(jobs, "two", "finished")
    newest = launch(jobs, "three")
    assert jobs.all == [live, newest]
    with pytest.raises(Refused):
        launch(jobs, "four")


def test_after_a_restart_each_job_has_its_label_again_whichever_is_back_first(jobs):
    def hear(name, label):
        batch = next(batches(play(with_pauses(1))[0], job_info(launch=name), BOOT_NS))
        return jobs.receive(Request(batch, batch.until_ns, None, ""), BOOT_NS, label=label)

    second, newcomer, first = hear("two", "sim-0badcafe"), hear("new", None), hear("one", "sim")
    assert [job.label for job in (first, second, newcomer)] == [
        "sim",
        "sim-0badcafe",
        f"sim-{newcomer.run_id}",
    ]


def test_a_job_whose_proxy_stays_down_is_unknown_and_silent(jobs):
    job = launch(jobs, "one")
    for member in job.ranks.values():
        member.connection, member.closed_ns = None, job.last_seen_ns
    for second in range(1, 20):
        later(jobs, job, second)
    assert (job.report.state, job.report.findings, job.silence_seconds) == ("unknown", (), 19)


def test_ranks_that_lose_their_proxy_and_come_back_one_by_one_are_not_lost(jobs):
    job = launch(jobs, "one")
    cut_ns = job.last_seen_ns
    for member in job.ranks.values():
        member.connection, member.closed_ns = None, cut_ns
    for second in range(1, 12):
        for rank in [0] if second == 10 else job.ranks if second == 11 else []:
            batch = replace(job.ranks[rank].latest, until_ns=cut_ns + second * SECOND_NS)
            jobs.receive(Request(batch, batch.until_ns, None, ""), batch.until_ns)
        jobs.tick(cut_ns + second * SECOND_NS)
        assert (job.has_ended, job.report.findings) == (False, ())
