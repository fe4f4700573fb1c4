"""What goes into traces, and what is counted. tests/system/test_otlp.py sends them to a real receiver."""

import threading
from collections import defaultdict

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from collexport.export import otlp, spans
from collexport.hub.jobs.registry import Jobs
from tests.hub.endpoint import Endpoint
from tests.hub.feeding import feed, often, with_pauses
from tests.simulation import loops
from tests.simulation.faults import collects
from tests.simulation.probes import job_info
from tests.simulation.ranks import steps


@pytest.fixture
def exporter(monkeypatch):
    exporter = InMemorySpanExporter()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "100000")
    monkeypatch.setattr(otlp, "_exporter", lambda: exporter)
    return exporter


def traces(exporter, program, size=4, of_steps=False, **how):
    jobs = Jobs(shared=False)
    job, _ = feed(jobs, program, job_info(size), **how)
    jobs.tracing._otlp and jobs.tracing._otlp.flush(100)
    found = defaultdict(list)
    for span in exporter.get_finished_spans():
        found[span.context.trace_id].append(span)
    assert jobs.tracing.counts(job) == (len(exporter.get_finished_spans()), 0)
    return [trace for trace in found.values() if (trace[-1].name == "slow step") == of_steps]


@steps(30)
def busy(rank, step):
    rank.work(0.01 + 0.1 * (step % 100 == 50 and rank.rank == 1))
    yield from rank.collective()


def test_a_large_group_shows_the_late_rank_and_its_pause_among_sixteen(exporter):
    late = [t for t in traces(exporter, with_pauses(5, culprit=17), size=40) if len(t) > 17]
    assert len(late) >= 5
    for *children, root in late:
        by_name = {span.name: span for span in children}
        assert (root.name, root.parent, len(children)) == ("ALLREDUCE world", None, 17)
        assert (
            root.attributes["collexport.late_rank"] == by_name["gc pause"].attributes["collexport.rank"] == 17
        )
        assert root.start_time <= by_name["gc pause"].start_time < by_name["gc pause"].end_time
        assert by_name["gc pause"].end_time <= by_name["rank 17"].start_time
        assert by_name["rank 17"].attributes["collexport.lateness_seconds"] == pytest.approx(0.25, abs=0.02)


def test_by_default_the_costly_collectives_go_with_a_few_ordinary_ones(exporter):
    roots = [trace[-1] for trace in traces(exporter, busy)]
    costly = sorted(
        r.attributes["collexport.sequence_number"]
        for r in roots
        if r.attributes["collexport.delay_seconds"] > 0.05
    )
    assert costly == list(range(50, 50 + 100 * len(costly), 100))
    assert len(costly) > 20
    assert 0 < len(roots) - len(costly) <= spans.ORDINARY_PER_SECOND * (31 + spans.BURST_SECONDS)


def test_the_rate_is_bounded_when_every_collective_is_costly(exporter):
    @steps(30)
    def program(rank, step):
        rank.work(0.01 * (rank.rank == 1))
        yield from rank.collective()

    per_second = spans.COSTLY_PER_SECOND + spans.ORDINARY_PER_SECOND
    assert 100 < len(traces(exporter, program)) <= per_second * (31 + spans.BURST_SECONDS)


def test_the_users_sampler_decides_among_all_collectives(exporter, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    numbers = sorted(
        trace[-1].attributes["collexport.sequence_number"] for trace in traces(exporter, with_pauses(10))
    )
    assert numbers == list(range(len(numbers)))
    assert len(numbers) > 50


def test_a_collective_has_the_number_of_its_step_if_the_job_counts_them(exporter, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    made = [span.attributes for trace in traces(exporter, loops.training(seconds=3)) for span in trace]
    assert len(made) > 100
    assert [each["collexport.step"] for each in made] == [
        each["collexport.sequence_number"] // 2 for each in made
    ]
    exporter.clear()
    monkeypatch.setattr(exporter, "_stopped", False)
    assert {"collexport.step" in trace[-1].attributes for trace in traces(exporter, with_pauses(3))} == {
        False
    }


def test_a_slow_step_has_a_span_that_says_where_its_time_went(exporter):
    def pause(rank, step):
        if (rank.rank, step) == (2, 30):
            rank.collect(2)

    program = loops.training(pause, loops.all_spend("checkpoint", 5, every=80), seconds=20)
    (paused,), (saving,) = traces(exporter, program, of_steps=True, sample_seconds=often)
    late, own = (
        {key.removeprefix("collexport."): v for key, v in s.attributes.items()} for s in (paused, saving)
    )
    assert (late["step"], late["late_rank"], own["step"]) == (30, 2, 79)
    assert [(span.end_time - span.start_time) / 1e9 for span in (paused, saving)] == pytest.approx(
        [2.1, 5.1], rel=0.05
    )
    assert (late["delay_seconds"], late["usual_seconds"]) == pytest.approx((2, 0.1), rel=0.05)
    assert late["gc_share"] * late["period_seconds"] == pytest.approx(2 / 4, rel=0.05)
    assert late["waiting_share"] * late["period_seconds"] == pytest.approx(2 * 3 / 4, rel=0.05)
    assert own["checkpoint_share"] * own["period_seconds"] == pytest.approx(5, rel=0.1)


def test_steady_steps_have_no_span(exporter):
    assert traces(exporter, loops.training(seconds=10, length=loops.varying(0.1)), of_steps=True) == []


def test_slow_steps_get_at_most_one_span_a_second(exporter):
    program = loops.training(collects(seconds=0.1, every=4), seconds=10, step_seconds=0.02)
    assert 7 <= len(traces(exporter, program, of_steps=True)) <= 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_SAMPLER", "always_off"),
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", ""),
    ],
)
def test_variables_that_switch_spans_off(exporter, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert traces(exporter, with_pauses(5)) == []


def test_spans_beyond_the_queue_of_a_hanging_endpoint_are_counted(exporter, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    traces(exporter, with_pauses(10))
    made = len(exporter.get_finished_spans())

    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "20")
    answer = threading.Event()
    monkeypatch.setattr(exporter, "export", lambda spans: answer.wait() and SpanExportResult.FAILURE)
    jobs = Jobs(shared=False)
    job, logs = feed(jobs, with_pauses(10))
    answer.set()
    jobs.tracing._otlp.flush(100)
    assert jobs.tracing.counts(job) == (0, made)
    assert sum("some spans could not be sent" in line for line in logs[0]) == 1


def test_the_one_warning_has_the_endpoints_reason(monkeypatch):
    with Endpoint(401) as endpoint:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{endpoint.server_port}")
        job, logs = feed(jobs := Jobs(shared=False), with_pauses(5))
        jobs.tracing._otlp.flush(100)
    jobs.tick(job.last_seen_ns)
    log = logs[0] + [text for _, _, text in job.log.take(0, job.last_seen_ns)]
    (warning,) = {line for line in log if "spans" in line}
    assert "401" in warning


def test_the_reason_has_no_login_or_query(exporter, monkeypatch):
    def export(spans):
        raise OSError("no route to https://me:s3cret@collector/v1/traces?key=s3cret today")

    monkeypatch.setattr(exporter, "export", export)
    feed(jobs := Jobs(shared=False), with_pauses(5))
    jobs.tracing._otlp.flush(100)
    assert jobs.tracing._otlp.problem == "OSError: no route to https://collector/v1/traces today"


def test_a_protocol_that_we_cannot_speak_is_logged_once(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    _, logs = feed(Jobs(shared=False), with_pauses(3, culprit=None))
    (message,) = logs[0]
    assert "OTEL_EXPORTER_OTLP_PROTOCOL='http/json'" in message
    assert "http/protobuf or grpc" in message
