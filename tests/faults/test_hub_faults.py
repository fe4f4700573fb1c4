"""The hub is stopped, killed, slow, talks nonsense, or has another protocol."""

import http.client
import json
import os
import signal
import sys
import threading
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from collexport.agent.ingest_client import IngestClient
from collexport.agent.parts import Part
from collexport.probe.transport.discovery import MAX_STARTS
from collexport.protocol import wire
from collexport.protocol.local import Hello, HubError
from tests.faults.steady import assert_unharmed, start_steady, wait_for_ranks
from tests.harness import free_port, get, wait_for
from tests.hub.bodies import body, header

REPLY = {"hub_ns": 1, "interval_seconds": 0.5, "wants_stack": False, "wants_dense_samples": False}
REPLY |= {"report": {}, "messages": []}


def ok(content):
    text = content if isinstance(content, bytes) else json.dumps(content).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)


NONSENSE = {
    "no HTTP": b"SSH-2.0\r\n\xff\xfe",
    "cut off": ok(REPLY)[:-9],
    "a web page": ok(b"<html>Please log in</html>"),
    "no such route": b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
    "no object": ok([]),
    "too many replies": ok(REPLY | {"others": [{}, {}]}),
    "nested without end": ok(b"[" * 100_000),
    "a pace that is no number": ok(REPLY | {"interval_seconds": float("nan")}),
    "a message that is no text": ok(REPLY | {"messages": [["id", "loud", None]]}),
    "a time that is no number": ok(REPLY | {"hub_ns": "now"}),
    "half an assignment": ok(REPLY | {"assignment": ["run"]}),
}
FIRST_PROTOCOL = b'HTTP/1.1 404 Not Found\r\nContent-Length: 22\r\n\r\n{"detail":"Not Found"}'
LATER_PROTOCOL = b"HTTP/1.1 426 No\r\nCollexport-Version: 9.0 (protocol 99)\r\nContent-Length: 0\r\n\r\n"


class Relay(ThreadingHTTPServer):
    """Stands before a hub. `answer` gets a function that asks that hub, and returns the bytes to send."""

    def __init__(self, hub_address=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub_address, self.url = hub_address, f"http://127.0.0.1:{self.server_port}"
        self.answer, self.answered = lambda ask: ok(ask()), Counter()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def do(self, answer, times):
        self.answer = answer
        wait_for(lambda: self.answered[answer] >= times, "the ranks' batches")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content, answer = self.rfile.read(int(self.headers["Content-Length"])), self.server.answer

        def ask():
            with closing(http.client.HTTPConnection(self.server.hub_address)) as hub:
                headers = {"Via": "relay", "Authorization": "Bearer secret"}
                headers[wire.PARTS_HEADER] = self.headers[wire.PARTS_HEADER]
                hub.request("POST", self.path, content, headers)
                return json.load(hub.getresponse())

        with suppress(OSError):  # the rank has given up
            self.wfile.write(answer(ask))
        self.server.answered[answer] += 1


def result_of(answer):
    with Relay() as relay, closing(IngestClient(Hello(relay.url, "", 0, {}, {}, 0, ()))) as client:
        relay.answer = lambda ask: answer
        return client.send([Part.of(body(header()))])[0]


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_is_an_error_of_the_hubs(kind):
    error = result_of(NONSENSE[kind])
    assert (type(error), error.failure != "version") == (HubError, True)


@pytest.mark.parametrize(
    ("answer", "hub_version"),
    [(FIRST_PROTOCOL, "0.1.0 (protocol 1)"), (LATER_PROTOCOL, "9.0 (protocol 99)")],
    ids=["earlier", "later"],
)
def test_a_rank_names_both_versions_if_the_hub_has_another_protocol(answer, hub_version):
    error = result_of(answer)
    assert error.failure == "version"
    assert f"rank has collexport {wire.VERSION}, but the hub has {hub_version}. Install" in str(error)


@pytest.mark.job
@pytest.mark.parallel
@pytest.mark.usefixtures("capture")
def test_a_jobs_own_hub_is_stopped_continued_and_killed_until_it_is_given_up(start):
    job = start_steady(start)
    run = wait_for_ranks(job, "healthy")["run_id"]
    os.kill(job.hub_pid(), signal.SIGSTOP)
    wait_for_ranks(job, "unknown", lambda report: "takes no events" in report["summary"])
    os.kill(job.hub_pid(), signal.SIGCONT)
    assert wait_for_ranks(job, "healthy")["run_id"] == run

    for _ in range(MAX_STARTS - 1):
        os.kill(job.hub_pid(), signal.SIGKILL)
        run = wait_for_ranks(job, "healthy", lambda report, run=run: report["run_id"] != run)["run_id"]
    os.kill(job.hub_pid(), signal.SIGKILL)
    wait_for_ranks(job, "unknown")
    assert_unharmed(start, job)
    assert job.pids() == []
    (warning,) = job.lines()
    assert "takes no events" in warning


@pytest.mark.job
@pytest.mark.parallel
@pytest.mark.usefixtures("capture")
@pytest.mark.whole_exit
def test_a_shared_hub_talks_nonsense_has_another_protocol_and_is_slow_when_the_job_ends(start, serve):
    address, is_over = f"127.0.0.1:{free_port()}", threading.Event()
    serve(
        sys.executable, "-m", "collexport", "serve", "--listen", address, env={"COLLEXPORT_TOKEN": "secret"}
    )
    wait_for(lambda: get(f"http://{address}/healthz"), "the hub")

    def repeating(ask):
        return ok(ask() | {"messages": [["never confirmed", 30, "once more"]]})

    with Relay(address) as relay:
        job = start_steady(start, hub=relay.url)
        wait_for_ranks(job, "healthy")
        for nonsense in [*NONSENSE.values(), ok(REPLY)]:
            relay.do(lambda ask, nonsense=nonsense: nonsense, times=2)
        wait_for_ranks(job, "unknown", lambda report: "makes no sense" in report["summary"])

        relay.do(lambda ask: FIRST_PROTOCOL, times=8)
        wait_for_ranks(job, "unknown", lambda report: "Install the same version" in report["summary"])

        relay.do(repeating, times=8)
        report = wait_for_ranks(job, "healthy")
        assert [rank["dropped"] for rank in report["ranks"]] == [0, 0]

        relay.answer = lambda ask: is_over.wait() and b""
        try:
            assert_unharmed(start, job)
        finally:
            is_over.set()
    (mismatch,) = [line for line in job.said() if "Install the same version on both" in line]
    warning, *others = [line for line in job.said() if line != mismatch]
    assert "takes no events" in warning
    assert others == ["once more"] * 2
