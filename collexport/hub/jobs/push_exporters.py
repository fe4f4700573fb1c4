"""Pushes each job's findings and notices to the webhook, and its spans to the OTLP endpoint."""

import logging
import os
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from collexport.analysis.stragglers.graph.matching import Collective
from collexport.export.notices import SILENT_SECONDS, STUCK_STATES, Notice, notice_for
from collexport.export.slow_steps import SlowStepChoice, step_number
from collexport.export.spans import SpanChoice, emit, emit_slow_step
from collexport.export.webhook import Webhook, message
from collexport.hub.jobs.job import Job
from collexport.protocol.events import SECOND_NS
from collexport.report import Finding

if TYPE_CHECKING:
    from collexport.export.otlp import Otlp

# A hub that is shutting down waits this long for each endpoint.
WEBHOOK_FLUSH_SECONDS = 2.0
SPAN_FLUSH_SECONDS = 1.5


@dataclass
class _Announced:
    """Holds what the webhook has been told about one run."""

    notices: set[str] = field(default_factory=set)  # their kinds
    long_waits: set[str] = field(default_factory=set)  # the ids of hangs that were posted as a mere warning
    unknown_since_ns: int | None = None
    dropped: int = 0

    def new_findings(self, job: Job) -> list[Finding]:
        """Return the findings that have appeared, and the hangs that have stopped the job only now."""
        if job.report.state not in STUCK_STATES:
            self.long_waits &= {finding.id for finding in job.report.findings}
            self.long_waits |= {finding.id for finding in job.new_findings if finding.kind == "hang"}
            return job.new_findings
        warned, self.long_waits = self.long_waits, set()
        return [*job.new_findings, *(finding for finding in job.report.findings if finding.id in warned)]

    def new_notices(self, job: Job, now_ns: int) -> list[Notice]:
        """Each is given once in a run, except that a job which is heard again may fall silent again."""
        is_heard = job.silence_seconds <= SILENT_SECONDS
        if is_heard:
            self.notices.discard("job_silent")
        is_unknown = is_heard and job.report.state == "unknown"
        self.unknown_since_ns = (self.unknown_since_ns or now_ns) if is_unknown else None
        unknown_seconds = (now_ns - (self.unknown_since_ns or now_ns)) / SECOND_NS
        notice = notice_for(job.report, job.silence_seconds, unknown_seconds)
        if notice is None or notice.kind in self.notices or job.is_unmonitored:
            return []
        self.notices.add(notice.kind)
        return [notice]


class WebhookNotifier:
    def __init__(self, url: str | None, public_url: str | None) -> None:
        self._webhook = Webhook(url) if url else None
        self._public_url = public_url
        self._announced: dict[str, _Announced] = {}  # by run id

    @property
    def is_idle(self) -> bool:
        return self._webhook is None or self._webhook.is_idle

    def offer(self, job: Job, now_ns: int) -> None:
        if self._webhook is None:
            return
        announced = self._announced.setdefault(job.run_id, _Announced())

        def on_failure(reason: str) -> None:
            announced.dropped += 1
            job.webhook_problem = job.webhook_problem or (
                f"the webhook did not take a post ({reason}). Check the hub's COLLEXPORT_WEBHOOK. "
                "collexport_webhook_posts_dropped_total counts such posts."
            )

        news: list[Finding | Notice] = [*announced.new_findings(job), *announced.new_notices(job, now_ns)]
        for each in news:
            page = self._public_url and f"{self._public_url}/?{urlencode({'job': job.label})}"
            self._webhook.post(message(job.report, each, page), on_failure)
        if job.webhook_problem and job.log.add_once(job.webhook_problem):
            # The hub logs it too, since a job that has died writes no more messages.
            logging.getLogger("collexport").warning("collexport: run %s: %s", job.run_id, job.webhook_problem)

    def dropped(self, job: Job) -> int:
        return self._announced[job.run_id].dropped if job.run_id in self._announced else 0

    def forget(self, job: Job) -> None:
        self._announced.pop(job.run_id, None)

    def flush(self) -> None:
        deadline = time.monotonic() + WEBHOOK_FLUSH_SECONDS
        while not self.is_idle and time.monotonic() < deadline:
            time.sleep(0.02)


class Tracing:
    def __init__(self) -> None:
        self._otlp: Otlp | None = None
        self._problem: str | None = None
        self._choices: dict[str, SpanChoice] = {}
        self._step_choices: dict[str, SlowStepChoice] = {}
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
        choice = self._choices.setdefault(job.run_id, SpanChoice(bool(os.environ.get("OTEL_TRACES_SAMPLER"))))
        epoch_ns, steps = time.time_ns() - time.monotonic_ns(), job.snapshot.steps
        for collective in choice.choose(collectives, now_ns, last=job.has_ended):
            number = step_number(steps, collective.last_arrival.start_ns)
            emit(self._otlp, collective, number, job.info.name, job.run_id, job.source_of, epoch_ns)
        step_choice = self._step_choices.setdefault(job.run_id, SlowStepChoice())
        for step in step_choice.choose(steps, collectives, last=job.has_ended):
            emit_slow_step(self._otlp, step, job.info.name, job.run_id, epoch_ns)
        if self._otlp.dropped[job.run_id]:
            job.log.add_once(
                f"some spans could not be sent ({self._otlp.problem}). Check the OTLP endpoint. "
                "collexport_spans_dropped_total counts them.",
                topic="spans",
            )

    def counts(self, job: Job) -> tuple[int, int]:
        """Return how many of the job's spans were sent, and how many were dropped."""
        return (0, 0) if self._otlp is None else (self._otlp.sent[job.run_id], self._otlp.dropped[job.run_id])

    def forget(self, job: Job) -> None:
        self._choices.pop(job.run_id, None)
        self._step_choices.pop(job.run_id, None)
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
