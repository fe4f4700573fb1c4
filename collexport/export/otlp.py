"""The OpenTelemetry SDK, set up from the OTEL_* variables, with a count of the spans that it loses."""

import os
import threading
from collections import Counter
from collections.abc import Sequence

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

RUN_ID = "collexport.run_id"
DEFAULT_QUEUE_SIZE = 2048
# The SDK's own default, 5 s, is as long as a hub may outlive its job.
DEFAULT_DELAY_MILLISECONDS = 1000


class Otlp:
    """Raises ValueError, with the remedy, if the variables ask for something that cannot be done."""

    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()  # by run id
        self.dropped: Counter[str] = Counter()
        self._queued = 0
        self._lock = threading.Lock()
        size = os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", "")
        self._queue_size = int(size) if size.isdecimal() else DEFAULT_QUEUE_SIZE

        resource = Resource.create({"service.name": "collexport"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(
                _Counting(_exporter(), self),
                schedule_delay_millis=None
                if "OTEL_BSP_SCHEDULE_DELAY" in os.environ
                else DEFAULT_DELAY_MILLISECONDS,
                max_export_batch_size=None
                if "OTEL_BSP_MAX_EXPORT_BATCH_SIZE" in os.environ
                else min(512, self._queue_size),
            )
        )
        self.tracer = self._provider.get_tracer("collexport")

    def reserve(self, run_id: str, spans: int) -> bool:
        """Claim room for a whole trace. The SDK's queue would drop single spans, and tell nobody."""
        with self._lock:
            if self._queued + spans > self._queue_size:
                self.dropped[run_id] += spans
                return False
            self._queued += spans
            return True

    def account(self, spans: Sequence[ReadableSpan], sent: bool) -> None:
        with self._lock:
            self._queued -= len(spans)
            (self.sent if sent else self.dropped).update(str((s.attributes or {}).get(RUN_ID)) for s in spans)

    def flush(self, seconds: float) -> None:
        """On a thread, since the SDK waits for a dead endpoint whatever time limit it is given."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(seconds)


class _Counting(SpanExporter):
    def __init__(self, exporter: SpanExporter, otlp: Otlp) -> None:
        self._exporter = exporter
        self._otlp = otlp

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        try:
            result = self._exporter.export(spans)
        finally:
            self._otlp.account(spans, sent=result is SpanExportResult.SUCCESS)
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
