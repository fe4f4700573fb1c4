"""Pushes each job's new findings to the webhook, and its collectives to the OTLP endpoint as spans."""

import logging
import os
import time
from typing import TYPE_CHECKING

from collexport.analysis.stragglers.graph.matching import Collective
from collexport.export.spans import SpanChoice
from collexport.export.webhook import Webhook, message
from collexport.hub.jobs.job import Job

if TYPE_CHECKING:
    from collexport.export.otlp import Otlp

# A hub that is shutting down waits this long for each endpoint.
WEBHOOK_FLUSH_SECONDS = 2.0
SPAN_FLUSH_SECONDS = 1.5


class WebhookNotifier:
    def __init__(self, url: str | None) -> None:
        self._webhook = Webhook(url) if url else None

    @property
    def is_idle(self) -> bool:
        return self._webhook is None or self._webhook.is_idle

    def offer(self, job: Job) -> None:
        def on_failure(reason: str) -> None:
            job.webhook_problem = job.webhook_problem or (
                f"the webhook did not take a finding ({reason}). Check the hub's COLLEXPORT_WEBHOOK."
            )

        if self._webhook is not None:
            for finding in job.new_findings:
                self._webhook.post(message(job.report, finding), on_failure)
        if job.webhook_problem and job.log.add_once(job.webhook_problem):
            # The hub logs it too, since a job that has died writes no more messages.
            logging.getLogger("collexport").warning("collexport: run %s: %s", job.run_id, job.webhook_problem)

    def flush(self) -> None:
        deadline = time.monotonic() + WEBHOOK_FLUSH_SECONDS
        while not self.is_idle and time.monotonic() < deadline:
            time.sleep(0.02)


class Tracing:
    def __init__(self) -> None:
        self._otlp: Otlp | None = None
        self._problem: str | None = None
        self._choices: dict[str, SpanChoice] = {}
        if _is_tracing_configured():
            from collexport.export import otlp  # It is slow to import, and most jobs send no spans.

            try:
                self._otlp = otlp.Otlp()
            except (OSError, ValueError) as error:
                self._problem = f"no spans are sent: {error}."

    def offer(self, job: Job, collectives: list[Collective], now_ns: int) -> None:
        if self._problem is not None:
            job.log.add_once(self._problem)
        if self._otlp is None:
            return
        from collexport.export.spans import emit

        choice = self._choices.setdefault(job.run_id, SpanChoice(bool(os.environ.get("OTEL_TRACES_SAMPLER"))))
        epoch_ns = time.time_ns() - time.monotonic_ns()
        for collective in choice.choose(collectives, now_ns, last=job.has_ended):
            emit(self._otlp, collective, job.info.name, job.run_id, job.source_of, epoch_ns)
        if self._otlp.dropped[job.run_id]:
            job.log.add_once(
                "some spans could not be sent: check the OTLP endpoint. "
                "collexport_spans_dropped_total counts them."
            )

    def counts(self, job: Job) -> tuple[int, int]:
        """Return how many of the job's spans were sent, and how many were dropped."""
        return (0, 0) if self._otlp is None else (self._otlp.sent[job.run_id], self._otlp.dropped[job.run_id])

    def forget(self, job: Job) -> None:
        self._choices.pop(job.run_id, None)
        if self._otlp is not None:
            del self._otlp.sent[job.run_id], self._otlp.dropped[job.run_id]

    def flush(self) -> None:
        if self._otlp is not None:
            self._otlp.flush(SPAN_FLUSH_SECONDS)


def _is_tracing_configured() -> bool:
    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    has_endpoint = variable("EXPORTER_OTLP_ENDPOINT") or variable("EXPORTER_OTLP_TRACES_ENDPOINT")
    return (
        bool(has_endpoint)
        and variable("SDK_DISABLED") != "true"
        and "otlp" in (variable("TRACES_EXPORTER") or "otlp")
    )
