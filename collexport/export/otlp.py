"""Sets up the OpenTelemetry SDK from the OTEL_* variables, and counts the spans that it sends or drops."""

import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Sequence

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from collexport.export.spans import RUN_ID
from collexport.export.text import printable

DEFAULT_QUEUE_SIZE = 2048
# The SDK's own default, 5 s, is as long as a hub may outlive its job.
DEFAULT_DELAY_MILLISECONDS = 1000
MAX_REASON_LENGTH = 300
# A shared hub's warning goes to its jobs' logs, and these parts of the endpoint's URL may be secrets.
_LOGIN_OR_QUERY = re.compile(r"(?<=//)[^/\s]*@|\?\S+")


class Otlp:
    """Holds the tracer. Creating it raises ValueError, with the remedy, if the variables cannot be obeyed."""

    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()  # by run id
        self.dropped: Counter[str] = Counter()
        self.problem = "the endpoint does not keep up"  # why spans were dropped, until an export has failed
        self._queued = 0
        self._lock = threading.Lock()
        size = os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", "")
        self._queue_size = int(size) if size.isdecimal() else DEFAULT_QUEUE_SIZE

        resource = Resource.create({"service.name": "collexport"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # Where an argument is None, the SDK reads the variable itself.
        delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else DEFAULT_DELAY_MILLISECONDS
        batch_size = None if "OTEL_BSP_MAX_EXPORT_BATCH_SIZE" in os.environ else min(512, self._queue_size)
        exporter = _CountingExporter(_exporter(), self)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, schedule_delay_millis=delay, max_export_batch_size=batch_size)
        )
        self.tracer = self._provider.get_tracer("collexport")

    def reserve(self, run_id: str, spans: int) -> bool:
        """Claim room for a whole trace. The SDK's queue would drop single spans, and do so silently."""
        with self._lock:
            if self._queued + spans > self._queue_size:
                self.dropped[run_id] += spans
                return False
            self._queued += spans
            return True

    def count_exported(self, spans: Sequence[ReadableSpan], sent: bool) -> None:
        with self._lock:
            self._queued -= len(spans)
            (self.sent if sent else self.dropped).update(str((s.attributes or {}).get(RUN_ID)) for s in spans)

    def flush(self, seconds: float) -> None:
        """Shut the SDK down on a thread, since it waits for a dead endpoint whatever its timeout."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(seconds)


class _Reasons(logging.Handler):
    """Keeps what the SDK's exporter logs, which is the only place where it says why it has failed."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class _CountingExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter, otlp: Otlp) -> None:
        self._exporter = exporter
        self._otlp = otlp

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        logger, reasons = logging.getLogger("opentelemetry.exporter"), _Reasons()
        logger.addHandler(reasons)
        try:
            result = self._exporter.export(spans)
        except Exception as error:
            result = SpanExportResult.FAILURE
            reasons.messages.append(f"{type(error).__name__}: {error}")
        logger.removeHandler(reasons)
        is_sent = result is SpanExportResult.SUCCESS
        if reasons.messages and not is_sent:  # After retries, the last says only that it has given up.
            self._otlp.problem = printable(_LOGIN_OR_QUERY.sub("", reasons.messages[0])[:MAX_REASON_LENGTH])
        self._otlp.count_exported(spans, is_sent)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _exporter() -> SpanExporter:
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    variable = next((name for name in variables if os.environ.get(name)), variables[-1])
    protocol = os.environ.get(variable, "").strip() or "http/protobuf"
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    if protocol != "grpc":
        raise ValueError(f"{variable}={protocol!r} is not allowed: it must be http/protobuf or grpc")
    try:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
    except ImportError:
        raise ValueError(f"{variable}=grpc needs collexport's `grpc` extra, which is not installed") from None
    return grpc.OTLPSpanExporter()
