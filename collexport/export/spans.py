"""Samples collectives, and turns each into a trace of arrivals and GC pauses. A slow step is one span."""

import heapq
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from collexport.analysis.example_collective import MIN_COSTLY_NS, shown_calls, shown_pauses
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.export.slow_steps import SlowStep
from collexport.protocol.events import SECOND_NS, RankIdentity

if TYPE_CHECKING:
    from collexport.export.otlp import Otlp

RUN_ID = "collexport.run_id"
# A span takes about 200 µs to make, so the number of traces is limited.
COSTLY_PER_SECOND = 4
ORDINARY_PER_SECOND = 0.5
SAMPLED_PER_SECOND = 100  # This applies where the user's own sampler decides.
BURST_SECONDS = 10
# The analysis hands over a few collectives at a time, so they are gathered for this long and then compared.
ROUND_NS = SECOND_NS


def emit(
    otlp: "Otlp",
    collective: Collective,
    step: int | None,
    job: str,
    run_id: str,
    source_of: Callable[[int], RankIdentity],
    epoch_ns: int,
) -> None:
    """Send one collective as a trace. `epoch_ns` is the Unix time at which the hub's clock read zero."""
    from opentelemetry.context import Context  # It is slow to import, and most hubs send no spans.
    from opentelemetry.trace import set_span_in_context

    calls, pauses = shown_calls(collective), shown_pauses(collective)
    last = collective.last_arrival
    first_ns = min(call.start_ns for call in calls)
    shared: dict[str, Any] = {
        "collexport.job": job,
        RUN_ID: run_id,
        "collexport.group": collective.group_label,
        "collexport.operation": collective.operation.name,
        "collexport.sequence_number": collective.sequence,
        **_step_attributes(step),
    }
    attributes = {
        **shared,
        **_call_attributes(last),
        "collexport.group_size": len(collective.members),
        "collexport.drop_count": sum(call.dropped for call in collective.calls.values()),
        "collexport.last_rank": last.rank,
        "collexport.delay_seconds": collective.delay_ns / SECOND_NS,
    }
    if collective.late_rank is not None:
        attributes["collexport.late_rank"] = collective.late_rank

    # The root span includes the GC pauses, so that a viewer draws them inside the trace.
    begin_ns = min([first_ns, *(pause.start_ns for pause in pauses)])
    name = f"{collective.operation.name} {collective.group_label}"
    root = otlp.tracer.start_span(name, Context(), attributes=attributes, start_time=begin_ns + epoch_ns)
    if not root.is_recording() or not otlp.reserve(run_id, 1 + len(calls) + len(pauses)):
        return
    parent = set_span_in_context(root)

    def child(name: str, rank: int, start_ns: int, end_ns: int, own: dict[str, Any]) -> None:
        source = source_of(rank)
        where = {"collexport.rank": rank, "collexport.node": source.node, "host.name": source.host}
        attributes = {**shared, **where, "process.pid": source.pid, **own}
        span = otlp.tracer.start_span(name, parent, attributes=attributes, start_time=start_ns + epoch_ns)
        span.end(end_ns + epoch_ns)

    for call in calls:
        own = {
            **_call_attributes(call),
            "collexport.lateness_seconds": (call.start_ns - first_ns) / SECOND_NS,
            "collexport.end_known": call.end_ns is not None,
        }
        child(f"rank {call.rank}", call.rank, call.start_ns, call.end_ns or call.start_ns, own)
    for pause in pauses:
        own = {"cpython.gc.generation": pause.generation}
        own |= {"collexport.where": pause.where} if pause.where else {}
        child("gc pause", collective.late_rank or 0, pause.start_ns, pause.end_ns, own)
    root.end(max(call.end_ns or call.start_ns for call in calls) + epoch_ns)


def emit_slow_step(otlp: "Otlp", step: SlowStep, job: str, run_id: str, epoch_ns: int) -> None:
    from opentelemetry.context import Context

    attributes = {
        "collexport.job": job,
        RUN_ID: run_id,
        **_step_attributes(step.number),
        "collexport.usual_seconds": step.usual_ns / SECOND_NS,
        "collexport.period_seconds": step.period.length_ns / SECOND_NS,
        **{f"collexport.{name}_share": share for name, share in step.period.split.shares().items() if share},
    }
    for rank, delay_ns in step.delays_ns.most_common(1):
        attributes |= {"collexport.late_rank": rank, "collexport.delay_seconds": delay_ns / SECOND_NS}
    span = otlp.tracer.start_span(
        "slow step", Context(), attributes=attributes, start_time=step.begin_ns + epoch_ns
    )
    if span.is_recording() and otlp.reserve(run_id, 1):
        span.end(step.end_ns + epoch_ns)


def _step_attributes(step: int | None) -> dict[str, Any]:
    return {} if step is None else {"collexport.step": step}


def _call_attributes(call: RankCall) -> dict[str, Any]:
    return {
        "collexport.bytes": call.start.nbytes,
        "collexport.gc_counts": (call.start.gc0, call.start.gc1, call.start.gc2),
        "collexport.drop_count": call.dropped,
    }


class _TokenBucket:
    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._tokens = self._capacity = per_second * BURST_SECONDS

    def take(self, wanted: int, elapsed_ns: int) -> int:
        self._tokens = min(self._tokens + self._per_second * elapsed_ns / SECOND_NS, self._capacity)
        granted = min(wanted, int(self._tokens))
        self._tokens -= granted
        return granted


class SpanChoice:
    """Picks the costliest collectives and a random few of the others, each at a limited rate."""

    def __init__(self, user_samples: bool) -> None:
        self._costly = _TokenBucket(COSTLY_PER_SECOND)
        self._ordinary = _TokenBucket(SAMPLED_PER_SECOND if user_samples else ORDINARY_PER_SECOND)
        self._pending: list[Collective] = []
        self._round_ns: int | None = None

    def choose(self, collectives: list[Collective], now_ns: int, last: bool = False) -> list[Collective]:
        self._pending += collectives
        elapsed_ns = ROUND_NS if self._round_ns is None else now_ns - self._round_ns
        if elapsed_ns < ROUND_NS and not last:
            return []
        pending, self._pending, self._round_ns = self._pending, [], now_ns

        costly = [collective for collective in pending if collective.delay_ns >= MIN_COSTLY_NS]
        chosen = heapq.nlargest(self._costly.take(len(costly), elapsed_ns), costly, key=lambda c: c.delay_ns)
        rest = [collective for collective in pending if collective not in chosen]
        return chosen + random.sample(rest, self._ordinary.take(len(rest), elapsed_ns))
