"""Requests and replies are decoded whole, and an error says what is wrong and where."""

import json
import re
from dataclasses import replace

import pytest

from collexport.protocol.decoding import decode_request
from collexport.protocol.wire import MAX_TEXT_LENGTH, Reply, decode_replies, encode_replies, encode_request
from tests.hub.bodies import body, call, header

REPLY = Reply(5, 0.5, False, False, {"state": "healthy"}, [("id", 30, "text" * MAX_TEXT_LENGTH)])


def test_a_request_is_read_whole():
    request = decode_request(body(header(errors=[], unseen_calls=[]), call()))
    assert list(request.batch.events()) == call()
    assert (request.batch.samples[0].activity, request.batch.source.agent_pid) == ("data_loading", 4700)
    assert decode_request(encode_request(request)) == request


def test_a_nodes_replies_are_read_whole_and_have_what_they_share_only_once():
    replies = [REPLY, replace(REPLY, wants_dense_samples=True, messages=[]), REPLY]
    assert decode_replies(encoded := encode_replies(replies), 3) == replies
    assert encoded.count(b"healthy") == 1


def test_long_text_is_cut_off():
    (pause,) = decode_request(body(header(pauses=[[1, 2, 2, "x" * 10**5]]))).batch.pauses
    assert pause.where == "x" * MAX_TEXT_LENGTH


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_name_is_valid_unicode_whatever_the_headers_encoding(encoding):
    text = json.dumps(header(job={"name": "a\udcff"})).encode(encoding)
    assert decode_request(body(text)).batch.job.name == "a\\udcff"


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (b"", "it ends within its header"),
        (body(b"[]"), "its header has no batch"),
        (body(b"[" * 10**5), "nested too deeply"),
        (body(header(), call())[:-8], "the columns differ in length"),
        (body(header(source={"rank": 2})), "the rank is outside the job"),
        (body(header(source={"rank": 0.5})), "batch: source: rank: 0.5 is not a 64-bit integer"),
        (body(header(dropped=2**63)), "dropped: 9223372036854775808 is not a 64-bit integer"),
        (body(header(job={"name": None})), "name: None is not text"),
        (body(header(job={"window_seconds": float("nan")})), "nan is not a finite number"),
        (body(header(groups=[[1, "key", "world", [0, "1"]]])), "groups: ranks: '1' is not"),
        (body(header(pauses=[[1, 2]])), "pauses: generation: "),
        (body(header(farewell=["vanished", 1])), "outcome: 'vanished' is not 'finished', 'failed'"),
        (body(header() | {"echo": [1]}), "echo: "),
        (body(header(dropped=True)), "dropped: True is not a 64-bit integer"),
        (body(header(expects_wait=1)), "expects_wait: 1 is not true or false"),
        (body(header(stack=["main", [], None, "dancing", False])), "stack: activity: 'dancing' is not"),
        (body(header(pauses=[[1, 2, 2, None, "more"]])), "batch: pauses: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_is_wrong_and_where(bad, problem):
    with pytest.raises(ValueError, match=re.escape(problem)):
        decode_request(bad)
