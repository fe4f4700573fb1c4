"""The real server, and requests that are too large, too many or never complete."""

import http.client
import socket
import threading

import pytest

from collexport.hub.api import app, limits
from collexport.hub.process import server
from collexport.protocol.wire import INGEST_PATH, LIVENESS_PATH, MISMATCH_STATUS, VERSION, VERSION_HEADER
from tests.harness import PATIENCE_SECONDS, wait_for
from tests.hub.bodies import body, call, header

SMALL = body(header(), call())
LARGE = body(header(job={"name": "large"}), call() * 40_000)  # of the size that is read one at a time


@pytest.fixture
def post(jobs):
    """Sends a request's head, and returns the connection."""
    listener, is_over, lines = socket.create_server(("127.0.0.1", 0)), threading.Event(), []
    address, apps = listener.getsockname(), {listener: app.application(app.for_ranks(jobs, "secret"))}
    thread = threading.Thread(target=server.run, args=(jobs, apps, is_over.is_set))
    thread.start()

    def post(length, token="secret", path=INGEST_PATH, more="", line=None):
        if line is None:
            lines.append(line := socket.create_connection(address, PATIENCE_SECONDS))
        head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n"
        line.sendall(f"{head}{more}\r\n".encode())
        return line

    yield post
    for line in lines:
        line.close()
    is_over.set()
    thread.join()


def answer(line, content=b""):
    if content:  # Even an empty write fails once the hub has refused the request and hung up.
        line.sendall(content)
    response = http.client.HTTPResponse(line)
    response.begin()
    return response.status, response.read().decode()


def in_its_turn(post, length, **options):
    """The server says "100 Continue" when it begins to read the body."""
    line = post(length, more="Expect: 100-continue\r\n", **options)
    assert line.recv(1000).startswith(b"HTTP/1.1 100")
    return line


@pytest.mark.parametrize("path", [INGEST_PATH, LIVENESS_PATH])
@pytest.mark.parametrize("token", ["", "wrong"])
def test_a_wrong_token_is_refused_before_the_body_is_sent(post, path, token):
    assert answer(post(len(SMALL), token, path))[0] == 401


@pytest.mark.parametrize(
    ("path", "more", "version"),
    [
        ("/ingest/v1", "", "0.1.0 (protocol 1)"),
        ("/ingest/v1/follow", "", "0.1.0 (protocol 1)"),
        ("/ingest/v99", f"{VERSION_HEADER}: 9.0 (protocol 99)\r\n", "9.0 (protocol 99)"),
    ],
)
def test_a_rank_of_another_protocol_is_told_both_versions_and_starts_no_job(post, jobs, path, more, version):
    status, text = answer(post(len(SMALL), path=path, more=more), SMALL)
    assert (status, jobs.all) == (MISMATCH_STATUS, [])
    expected = (
        f"the rank has collexport {version}, but the hub has {VERSION}. Install the same version on both"
    )
    assert text[:200] == expected  # a rank logs no more than that


def test_a_wrong_url_is_not_taken_for_a_hub_of_the_first_protocol(post):
    response = http.client.HTTPResponse(post(0, path=f"/status{INGEST_PATH}"))
    response.begin()
    assert (response.status, response.getheader(VERSION_HEADER)) == (404, VERSION)


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(post):
    assert answer(post(limits.BODY_BYTES.most + 1)) == (413, str(limits.BODY_BYTES.refusal()))
    in_its_turn(post, limits.BODY_BYTES.most)


def test_headers_without_end_are_refused(post):
    assert answer(post(len(SMALL), more=f"Cookie: {'x' * 60_000}\r\n"), SMALL)[0] == 200
    endless = post(0, more=f"Cookie: {'x' * limits.HTTP_HEADER_BYTES.most}")
    assert answer(endless) == (431, str(limits.HTTP_HEADER_BYTES.refusal()))


def test_large_bodies_take_turns_and_small_ones_pass_them(post, jobs, monkeypatch):
    monkeypatch.setattr(limits, "SLOT_WAIT_SECONDS", 0.1)
    first = in_its_turn(post, len(LARGE))
    assert answer(post(len(SMALL)), SMALL)[0] == 200
    turned_away = post(len(LARGE))
    assert (answer(turned_away)[0], turned_away.recv(1)) == (503, b"")
    assert [job.info.name for job in jobs.all] == ["old"]

    monkeypatch.setattr(limits, "SLOT_WAIT_SECONDS", PATIENCE_SECONDS)
    waiting = post(len(LARGE))
    assert answer(first, LARGE)[0] == answer(waiting, LARGE)[0] == 200


def test_a_rank_that_freezes_in_a_request_loses_its_turn_and_is_not_taken_for_dead(post, jobs, monkeypatch):
    line = post(len(SMALL))
    assert answer(line, SMALL)[0] == 200
    monkeypatch.setattr(limits, "ARRIVAL_SECONDS", 0.1)
    post(len(LARGE), line=line)
    assert line.recv(1000) == b""
    monkeypatch.setattr(limits, "ARRIVAL_SECONDS", PATIENCE_SECONDS)
    in_its_turn(post, len(LARGE))
    assert jobs.all[0].ranks[0].closed_ns is None


def test_hanging_up_after_a_refusal_is_no_death_but_otherwise_it_is(post, jobs):
    lines = []
    for rank in (0, 1):
        content = body(header(source={"rank": rank}))
        lines.append(post(len(content)))
        assert answer(lines[-1], content)[0] == 200
    assert answer(post(4, line=lines[0]), b"junk")[0] == 400
    for line in lines:
        line.close()
    wait_for(lambda: jobs.all[0].ranks[1].closed_ns, "the hub to see it")
    assert jobs.all[0].ranks[0].closed_ns is None
