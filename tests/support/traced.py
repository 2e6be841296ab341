"""The shop, in a process that writes each span to a file as it ends."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from support.agents import shop
from support.kit import Effects

provider = TracerProvider()
spans = (Effects().folder / "spans").open("a")
exporter = ConsoleSpanExporter(out=spans, formatter=lambda span: span.to_json(indent=None) + "\n")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

__all__ = ["shop"]
