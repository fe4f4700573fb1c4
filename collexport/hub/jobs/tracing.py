"""Sends the chosen collectives of each job as traces, if the OTEL_* variables ask for that."""

import os
import time
from typing import TYPE_CHECKING

from collexport.analysis.stragglers.graph.matching import Collective
from collexport.export.spans import SpanChoice
from collexport.hub.jobs.job import Job

if TYPE_CHECKING:
    from collexport.export.otlp import Otlp

FLUSH_SECONDS = 1.5


class Tracing:
    def __init__(self) -> None:
        self._otlp: Otlp | None = None
        self._problem: str | None = None
        self._choices: dict[str, SpanChoice] = {}
        if _wanted():
            from collexport.export import otlp  # slow to import, and most jobs send no spans

            try:
                self._otlp = otlp.Otlp()
            except (OSError, ValueError) as error:
                self._problem = f"no spans are sent: {error}."

    def offer(self, job: Job, collectives: list[Collective], now_ns: int) -> None:
        if self._problem is not None:
            job.log.say_once(self._problem)
        if self._otlp is None:
            return
        from collexport.export.spans import emit

        choice = self._choices.setdefault(job.run_id, SpanChoice(bool(os.environ.get("OTEL_TRACES_SAMPLER"))))
        epoch_ns = time.time_ns() - time.monotonic_ns()
        for collective in choice.choose(collectives, now_ns, last=job.has_ended):
            emit(self._otlp, collective, job.info.name, job.run_id, job.source_of, epoch_ns)
        if self._otlp.dropped[job.run_id]:
            job.log.say_once(
                "some spans could not be sent: check the OTLP endpoint. "
                "collexport_spans_dropped_total counts them."
            )

    def counts(self, job: Job) -> tuple[int, int]:
        """Spans sent, and spans dropped."""
        return (0, 0) if self._otlp is None else (self._otlp.sent[job.run_id], self._otlp.dropped[job.run_id])

    def forget(self, job: Job) -> None:
        self._choices.pop(job.run_id, None)
        if self._otlp is not None:
            del self._otlp.sent[job.run_id], self._otlp.dropped[job.run_id]

    def flush(self) -> None:
        if self._otlp is not None:
            self._otlp.flush(FLUSH_SECONDS)


def _wanted() -> bool:
    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    has_endpoint = variable("EXPORTER_OTLP_ENDPOINT") or variable("EXPORTER_OTLP_TRACES_ENDPOINT")
    return (
        bool(has_endpoint)
        and variable("SDK_DISABLED") != "true"
        and "otlp" in (variable("TRACES_EXPORTER") or "otlp")
    )
