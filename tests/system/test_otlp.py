"""Spans from a real job, to a receiver that we did not write."""

import re
import time
from collections import defaultdict

import pytest

from tests.harness import TRAIN, free_port, get, get_json, wait_for

pytestmark = pytest.mark.job


@pytest.fixture
def receiver(serve, program):
    agent = program("ddapm-test-agent", "`make test-extended` installs it")
    ports = {"http/protobuf": free_port(), "grpc": free_port()}
    serve(
        agent,
        *("--host", "127.0.0.1", "--port", str(free_port()), "--disable-llmobs-data-forwarding"),
        *("--otlp-http-port", str(ports["http/protobuf"]), "--otlp-grpc-port", str(ports["grpc"])),
    )
    wait_for(lambda: get(f"http://127.0.0.1:{ports['http/protobuf']}/test/session/traces"), "the receiver")
    return ports


def attributes(record):
    return {item["key"]: next(iter(item["value"].values())) for item in record["attributes"]}


def traces(ports):
    found = defaultdict(dict)
    for request in get_json(f"http://127.0.0.1:{ports['http/protobuf']}/test/session/traces"):
        for group in request["resource_spans"]:
            for span in (span for scope in group["scope_spans"] for span in scope["spans"]):
                found[span["trace_id"]][span["name"]] = (
                    span | attributes(span) | attributes(group["resource"])
                )
    return list(found.values())


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_trace_shows_who_came_late_and_the_pause_behind_it(start, receiver, protocol):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver[protocol]}",
        "OTEL_SERVICE_NAME": "training",
        "OTEL_RESOURCE_ATTRIBUTES": "team=vision",
    }
    if protocol == "grpc":
        variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
    start(TRAIN, "--fault", "hoard", env=variables)

    def late_by_a_pause():
        for trace in traces(receiver):
            pause = trace.get("gc pause", {})
            if "ALLREDUCE world" in trace and "keep_records" in pause.get("collexport.where", ""):
                return trace
        return None

    trace = wait_for(late_by_a_pause, "a trace with a pause")
    root, pause, late = trace.pop("ALLREDUCE world"), trace["gc pause"], trace["rank 2"]
    assert sorted(trace) == ["gc pause", "rank 0", "rank 1", "rank 2", "rank 3"]
    assert {span["parent_span_id"] for span in trace.values()} == {root["span_id"]}
    assert (root["service.name"], root["team"]) == ("training", "vision")
    assert root["collexport.late_rank"] == pause["collexport.rank"] == "2"
    assert int(pause["end_time_unix_nano"]) <= int(late["start_time_unix_nano"])
    assert abs(int(root["start_time_unix_nano"]) / 1e9 - time.time()) < 600
    assert pause["cpython.gc.generation"] in ("0", "1", "2")
    for span in (root, late):
        assert (span["collexport.group"], span["collexport.operation"]) == ("world", "ALLREDUCE")
        assert int(span["collexport.bytes"]) > 0
        assert int(span["collexport.sequence_number"]) > 0
        assert (len(span["collexport.gc_counts"]["values"]), span["collexport.drop_count"]) == (3, "0")


@pytest.mark.parallel
def test_spans_for_a_dead_endpoint_are_counted_and_the_hub_still_ends(start):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
    }
    job = start(TRAIN, ranks=2, env=variables)
    job.wait_for_log("some spans could not be sent")
    assert float(re.search(r"spans_dropped_total{.*} (.*)", get(f"{job.url}/metrics"))[1]) > 0
    job.finish()
    wait_for(lambda: not job.pids(), "the hub to end")
