"""What is beyond a limit is refused clearly, and a refusal accuses nobody."""

import re
from dataclasses import replace

import pytest

from collexport import settings
from collexport.hub.api import limits
from collexport.hub.api.limits import Limit, Refused
from collexport.hub.jobs.ranks import TAIL
from collexport.protocol import wire
from collexport.protocol.decoding import decode_request
from collexport.protocol.events import SECOND_NS, Event
from tests.harness import ROOT
from tests.hub.bodies import NOW_NS, body, call, header
from tests.hub.feeding import feed, with_pauses
from tests.hub.test_routes import TOKEN

LIMITS = [limit for limit in vars(limits).values() if isinstance(limit, Limit)]


def test_the_docs_list_the_limits_as_they_are_declared():
    text = (ROOT / "docs" / "deployment.md").read_text().partition("\n## Limits")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| ([\d,]+) \| (.*) \| (\d+) \|$", text, re.MULTILINE)
    assert listed == [(f"{limit.most:,}", limit.what, str(limit.status)) for limit in LIMITS]
    sizes = re.findall(r"(\d+) of up to (\d+) ([KM])iB", text)
    assert {
        int(size) * {"K": 2**10, "M": 2**20}[unit]: int(n) for n, size, unit in sizes
    } == limits.BODIES_AT_ONCE
    for phrase in (
        f"unread for {limits.SLOT_WAIT_SECONDS} s",
        f"| {limits.ARRIVAL_SECONDS} s for a request",
        f"| {limits.HELD_EVENTS:,} events",
        f"last {TAIL} events",
        f"| {wire.MAX_TEXT_LENGTH:,} characters",
    ):
        assert phrase in text


def test_the_limits_admit_whatever_the_settings_do_and_fit_a_ranks_log():
    queue_size = settings.load({"queue_size": 2**20}, print).queue_size
    with pytest.raises(ValueError, match="queue_size"):
        settings.load({"queue_size": queue_size + 1}, print)
    assert queue_size * len(Event._fields) * 8 + limits.METADATA_BYTES.most <= limits.BODY_BYTES.most
    assert settings.MAX_NAME_LENGTH < limits.NAME_LENGTH.most < wire.MAX_TEXT_LENGTH
    assert max(len(str(limit.refusal())) for limit in LIMITS) <= 200


def padded(size):
    return body(body(header())[4:].ljust(size))


@pytest.mark.parametrize(
    ("limit", "with_so_many"),
    [
        (limits.METADATA_BYTES, padded),
        (
            limits.GROUPS,
            lambda count: body(header(groups=[[i, f"key/{i}", "tp", [0]] for i in range(count)])),
        ),
        (limits.RANKS, lambda count: body(header(job={"world_size": count}))),
        (limits.NAME_LENGTH, lambda count: body(header(job={"name": "é" * count}))),
        (limits.NAME_LENGTH, lambda count: body(header(source={"node": "n" * count}))),
    ],
    ids=["description", "groups", "ranks", "job", "node"],
)
def test_a_batch_at_a_limit_is_taken_and_one_beyond_it_refused(jobs, client, limit, with_so_many):
    refused = client.post(wire.INGEST_PATH, content=with_so_many(limit.most + 1), headers=TOKEN)
    assert (refused.status_code, refused.text, jobs.all) == (limit.status, str(limit.refusal()), [])
    assert client.post(wire.INGEST_PATH, content=with_so_many(limit.most), headers=TOKEN).status_code == 200


def test_a_rank_that_floods_is_refused_for_the_rest_of_the_second_and_its_peer_is_not(jobs):
    flooding, peer = (decode_request(body(header(source={"rank": rank}))) for rank in (0, 1))
    for _ in range(limits.BATCH_RATE.most):
        jobs.receive(flooding, NOW_NS)
    with pytest.raises(Refused, match="batches a second"):
        jobs.receive(flooding, NOW_NS)
    jobs.receive(peer, NOW_NS)
    jobs.receive(flooding, NOW_NS + SECOND_NS)


def states_after_rank_1_has_closed(jobs, job, each_second=lambda now_ns: None):
    """The other ranks go on reporting."""
    began_ns, states = job.last_seen_ns, set()
    jobs.note_closed(1, began_ns)
    for now_ns in range(began_ns, began_ns + 10 * SECOND_NS, SECOND_NS):
        each_second(now_ns)
        for rank in (0, 2, 3):
            batch = replace(job.ranks[rank].latest, until_ns=now_ns, columns=[()] * len(Event._fields))
            jobs.receive(wire.Request(batch, now_ns, None, ""), now_ns, rank)
        jobs.tick(now_ns)
        states.add(job.report.state)
    return states


def test_a_rank_that_is_refused_and_hangs_up_is_not_lost_and_the_log_says_why(jobs):
    job, _ = feed(jobs, with_pauses(10, culprit=None))
    jobs.note_refused(1, "too large")
    assert "failed" not in states_after_rank_1_has_closed(jobs, job)
    assert (job.report.state, job.report.ranks_reporting, job.report.findings) == ("unknown", 3, ())
    assert [text for _, _, text in job.log.take(0, job.last_seen_ns)] == [
        "the hub has refused a batch from the node of rank 1: too large"
    ]


def test_no_rank_is_lost_while_the_hub_turns_batches_away_unread_but_it_is_afterwards(jobs):
    job, _ = feed(jobs, with_pauses(10, culprit=None))
    assert "failed" not in states_after_rank_1_has_closed(jobs, job, jobs.note_busy)
    assert "failed" in states_after_rank_1_has_closed(jobs, job)


def test_late_batches_are_held_within_a_bound_and_the_rest_count_as_dropped(jobs, monkeypatch):
    monkeypatch.setattr(limits, "HELD_EVENTS", 500)
    own_clock = {"clock": wire.clock_id()}

    def send(number, late_ns, **fields):
        events = [event for n in range(200 * number, 200 * number + 200) for event in call(n)]
        until_ns = NOW_NS + number
        made = header(source=own_clock, position=400 * number, until_ns=until_ns, **fields)
        return jobs.receive(decode_request(body(made | {"sent_ns": until_ns + late_ns}, events)), NOW_NS)

    for number in range(3):
        job = send(number, late_ns=9 * SECOND_NS)
    assert sum(member.held_events for member in job.ranks.values()) == 400 + 2 * TAIL
    send(3, late_ns=0)
    jobs.tick(NOW_NS)
    (rank,) = job.report.ranks
    assert (rank.dropped, 2 * rank.collectives + rank.dropped) == (2 * (400 - TAIL), 1600)
    assert (job.report.state, job.buffer.held_events) == ("unknown", 0)
    assert ["no room" in note for note in job.report.notes] == [True]


def test_a_full_hub_takes_the_ranks_of_its_jobs_and_refuses_a_new_one(jobs, client, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", limits.JOBS._replace(most=1))
    bodies = [header(), header(source={"rank": 1}), header(job={"name": "new"})]
    answers = [client.post(wire.INGEST_PATH, content=body(each), headers=TOKEN) for each in bodies]
    assert [answer.status_code for answer in answers] == [200, 200, limits.JOBS.status]
    assert answers[-1].text == str(limits.JOBS.refusal())
