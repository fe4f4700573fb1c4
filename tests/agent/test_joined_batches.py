"""An agent's client against the real routes: several ranks in one request."""

import socket
import threading
from contextlib import closing

import pytest

from collexport.agent.ingest_client import IngestClient
from collexport.agent.parts import Part
from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from collexport.hub.process import server
from collexport.protocol import wire
from collexport.protocol.local import Hello, HubError
from tests.hub.bodies import NOW_NS, body, call, header


class CountingJobs(Jobs):
    def __init__(self):
        super().__init__(shared=True)
        self.arrivals = []

    def receive(self, request, now_ns, *rest):
        job = super().receive(request, now_ns, *rest)
        self.arrivals.append((now_ns, request.batch.source.rank, request.batch.position))
        return job


@pytest.fixture
def hub():
    jobs, listener, is_over = CountingJobs(), socket.create_server(("127.0.0.1", 0)), threading.Event()
    url, apps = (
        f"http://127.0.0.1:{listener.getsockname()[1]}",
        {listener: app.application(app.for_ranks(jobs, "t"))},
    )
    (thread := threading.Thread(target=server.run, args=(jobs, apps, is_over.is_set))).start()
    with closing(IngestClient(Hello(url, "t", 60, {}, {}, 0, ()))) as client:
        yield jobs, client
    is_over.set()
    thread.join()


def part(rank, number=0, **fields):
    source = {"rank": rank, "member": f"member-{rank}", "clock": wire.clock_id()}
    return Part.of(
        body(header(source=source, position=2 * number, until_ns=NOW_NS + number, **fields), call(number))
    )


def test_the_batches_of_a_node_go_in_one_request(hub):
    jobs, client = hub
    assert [type(reply) for reply in client.send([part(0), part(1)])] == [wire.Reply] * 2
    assert (len(jobs.arrivals), len({now_ns for now_ns, _, _ in jobs.arrivals})) == (2, 1)


def test_a_batch_that_is_refused_costs_the_other_ranks_nothing(hub):
    jobs, client = hub
    refused, taken = client.send([part(0, dropped=-1), part(1)])
    assert (type(refused), "HTTP 400" in str(refused), type(taken)) == (HubError, True, wire.Reply)
    assert list(jobs.all[0].ranks) == [1]


def test_a_hub_that_has_restarted_gets_each_ranks_latest_batches_again(hub):
    jobs, client = hub
    client.send([part(0), part(1)])
    jobs.all.clear()
    jobs.arrivals.clear()
    assert [type(reply) for reply in client.send([part(0, 1), part(1, 1)])] == [wire.Reply] * 2
    assert [arrival[1:] for arrival in jobs.arrivals] == [(0, 0), (0, 2), (1, 0), (1, 2)]
