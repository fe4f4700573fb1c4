"""What an agent makes of its ranks' events, and what a shard takes."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from collexport.agent.parts import Part
from collexport.agent.summing import event_log, lookups
from collexport.agent.summing.reducer import NodeReducer
from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from collexport.protocol import wire
from collexport.protocol.decoding import decode_batch
from collexport.protocol.events import SECOND_NS, Event, Group
from collexport.sums import arrivals, counts
from collexport.sums.messages import NodeHeader, NodeSums, Order, ShardAnswer
from tests.analysing import damaged, seeded
from tests.hub.feeding import feed, with_pauses
from tests.simulation import faults, shapes
from tests.simulation.probes import batches, job_info
from tests.simulation.ranks import BOOT_NS, play

TOKEN = {"Authorization": "Bearer secret"}


def reducer_of(own_batches):
    reducer = NodeReducer(1)
    for batch in own_batches:
        part = Part.of(wire.encode_batch(batch, logged=""))
        reducer.logs or reducer.begin(part)
        reducer.add({0: part}, batch.until_ns)
    return reducer


def lone_batches(seconds):
    (rank,) = play(shapes.ddp(faults.nothing, seconds), size=1)
    return batches(rank, job_info(size=1), rank.now_ns)


@seeded
@given(st.lists(st.tuples(*[st.integers(-(2**62), 2**62) | st.integers(0, 3)] * 15), min_size=1))
def test_whatever_the_events_an_agent_gives_them_back(events):
    events = [(phase, BOOT_NS, *rest[:3], rest[3] % 13, *rest[4:]) for phase, _, *rest in events]
    batch = replace(next(lone_batches(0.1)), columns=list(zip(*events, strict=True)))
    reducer = reducer_of([batch])
    fetched = lookups.fetch(reducer.logs[0], Order(0, 0, BOOT_NS), reducer.last_arrivals, 0)
    assert [tuple(event[: len(Event._fields)]) for event in fetched.events] == events


def test_an_agent_keeps_two_minutes_and_of_a_busy_rank_less(monkeypatch):
    def kept_seconds():
        log = reducer_of(lone_batches(150)).logs[0]
        return (log.moved_ns - log.blocks[0].columns[1, 0]) / SECOND_NS

    assert 120 <= kept_seconds() < 122
    monkeypatch.setattr(event_log, "MANY_EVENTS", 10)
    assert 15 <= kept_seconds() < 17


def test_a_batch_that_is_sent_again_counts_once():
    own = list(lone_batches(3))
    once, twice = (reducer_of(each) for each in (own, [batch for batch in own for _ in range(2)]))
    sums = [reducer.take(NodeHeader("", ""), own[-1].until_ns, 0, 0) for reducer in (once, twice)]
    assert sums[0].ranks[counts.CALLS] > 25
    assert sums[0].encode() == sums[1].encode()


@seeded
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 4), min_size=1), st.data())
def test_arrivals_merge_alike_however_they_are_split(calls, data):
    table = np.array([(number, time, rank, 1, 9, hash, hash) for number, time, rank, hash in calls]).T
    cut = data.draw(st.integers(0, len(calls)))
    parts = np.hstack([arrivals.merged(table[:, cut:]), arrivals.merged(table[:, :cut])])
    expected = [
        [number, *max(call[1:3] for call in own), len(own), 9, min(c[3] for c in own), max(c[3] for c in own)]
        for number in range(5)
        if (own := [call for call in calls if call[0] == number])
    ]
    assert arrivals.merged(parts).T.tolist() == expected


@pytest.mark.parametrize("ranks", [list(range(3, 4000, 8)), [*range(40), 77], list(range(40, 0, -1)), [1, 2]])
def test_a_groups_members_survive_the_wire_and_evenly_spaced_ones_take_no_room(ranks):
    batch = next(lone_batches(0.1))
    batch = replace(batch, job=job_info(size=4000), groups=[Group(0, "key", "dp", ranks)])
    encoded = wire.encode_batch(batch)
    assert list(decode_batch(encoded)["batch"].groups[0].ranks) == ranks
    assert wire.header_bytes(encoded) < 1800


def test_the_agent_of_a_small_job_does_not_load_numpy():
    program = "import sys, collexport.agent.__main__; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.fixture
def summed(few_tracked):
    jobs = Jobs(shared=True)
    job, _ = feed(jobs, with_pauses(1), job_info(size=10))
    return jobs, job, TestClient(app.application(app.for_readers(jobs), app.for_ranks(jobs, "secret")))


def test_a_shard_wants_the_token_and_knows_only_the_hubs_runs(summed):
    _, job, client = summed
    sums = NodeSums(NodeHeader(job.run_id, "agent")).encode()
    for path in (wire.SUMS_PATH, wire.ORDERS_PATH, f"{wire.SHARD_PATH}?run={job.run_id}&rank=0"):
        assert client.post(path, content=sums).status_code == 401
    answer = ShardAnswer.decode(client.post(wire.SUMS_PATH, content=sums, headers=TOKEN).content)
    assert json.loads(answer.documents[0])["report"]["run_id"] == job.run_id
    unknown = NodeSums(NodeHeader("other", "agent")).encode()
    assert client.post(wire.SUMS_PATH, content=unknown, headers=TOKEN).status_code == 410
    assert client.post(f"{wire.SHARD_PATH}?run=other&rank=0", headers=TOKEN).status_code == 410


def test_damaged_sums_are_refused_or_taken_and_the_hub_goes_on(summed):
    jobs, job, client = summed
    reducer, statuses = reducer_of(lone_batches(1)), set()
    sums = reducer.take(NodeHeader(job.run_id, "agent"), job.last_seen_ns, 0, 0).encode()

    @seeded
    @given(damaged(sums))
    def check(body):
        statuses.add(client.post(wire.SUMS_PATH, content=body, headers=TOKEN).status_code)
        jobs.tick(job.last_seen_ns)
        assert client.get("/status").status_code == 200

    check()
    assert {200, 400} <= statuses <= {200, 400, 410}
    assert client.get("/metrics").status_code == 200
