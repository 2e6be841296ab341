"""Where the command's metrics and spans go. As a library, Perdure leaves that to its host."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    PrometheusConfig,
    Runtime,
    TelemetryConfig,
)

from perdure.errors import ConfigurationError

# Temporal's own end at 10 s, which is where turns begin.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
BUCKETS = {f"perdure_{kind}_duration": SECONDS for kind in ("turn", "model", "tool")}


def temporal_runtime(metrics_address: str | None, process: int | None) -> Runtime:
    """Its logs join Python's, where by default they would go to stdout in a format of their own."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio"), append_target_to_name=False)
    metrics = None
    if metrics_address:
        metrics = PrometheusConfig(
            metrics_address,
            counters_total_suffix=True,
            unit_suffix=True,
            durations_as_seconds=True,
            histogram_bucket_overrides=BUCKETS,
        )
    return Runtime(
        telemetry=TelemetryConfig(
            logging=replace(LoggingConfig.default, forwarding=forwarding),
            metrics=metrics,
            global_tags={} if process is None else {"process": str(process)},
        )
    )


def _otlp(setting: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{setting}"
    )


@contextmanager
def exporting_spans() -> Iterator[None]:
    """If OpenTelemetry's variables name a collector. A provider that the user's module has set stays."""
    if not _otlp("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return
    try:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

            if (protocol := _otlp("PROTOCOL")) not in (None, "http/protobuf"):
                raise ConfigurationError(
                    f"Perdure sends spans as http/protobuf, and OTEL_EXPORTER_OTLP_PROTOCOL is {protocol}. "
                    "Use your collector's HTTP port, which is usually 4318."
                )
            resource = Resource.create({"service.name": "perdure"}).merge(OTELResourceDetector().detect())
            ours = TracerProvider(resource=resource)
            ours.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            trace.set_tracer_provider(ours)
    except ImportError as error:
        raise ConfigurationError(
            f"An OTLP endpoint is set, and sending spans needs {error.name}. Install Perdure's `otel` "
            "extra, or set OTEL_TRACES_EXPORTER=none."
        ) from None
    try:
        yield
    finally:
        if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
            provider.force_flush()
