"""OpenTelemetry spans, by the GenAI conventions.

No process lives as long as a turn may. So the ids of a turn's span are derived from the turn, which lets any
worker put spans under it, and the one worker that collects the turn's ending from the store sends it.
"""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.activities.telemetry import ToolRun
from perdure.messages import Usage
from perdure.model import Model, Reply
from perdure.store.head import EndedRun
from perdure.store.ledger import Snapshot
from perdure.store.steps import digest

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
PROVIDERS = {"OpenAI": "openai", "Anthropic": "anthropic", "Gemini": "gcp.gen_ai", "Ollama": "ollama"}

_W3C = TraceContextTextMapPropagator()


class _TurnIds(IdGenerator):
    """Each run of a turn, from its start or a resume, has a span. All are in one trace."""

    def __init__(self, uid: str, turn_id: str, epoch: int, traceparent: str | None) -> None:
        self.parent = _W3C.extract({"traceparent": traceparent or ""}, Context())
        caller = trace.get_current_span(self.parent).get_span_context()
        self._trace_id = caller.trace_id or int(digest(uid, turn_id)[:16] + digest(turn_id, uid)[:16], 16)
        self._span_id = int(digest(uid, epoch)[:16], 16)

    def generate_trace_id(self) -> int:
        return self._trace_id

    def generate_span_id(self) -> int:
        return self._span_id


def _usage(usage: Usage | None) -> dict[str, int]:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _about(operation: str, agent: str, session_id: str, turn_id: str) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": agent,
        "gen_ai.conversation.id": session_id,
        "perdure.turn.id": turn_id,
    }


def _mark_failed(span: Span, kind: str | None) -> None:
    """Only the kind: an error's text can quote content."""
    if kind:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR)


class Tracing:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._content = os.environ.get(CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")

    @classmethod
    def if_set_up(cls) -> Self | None:
        tracer = trace.get_tracer("perdure")
        return cls(tracer) if isinstance(tracer, Tracer) else None

    def turn(self, run: EndedRun) -> None:
        tracer = copy.copy(self._tracer)
        tracer.id_generator = ids = _TurnIds(run.uid, run.turn_id, run.epoch, run.traceparent)
        attributes = _about("invoke_agent", run.agent, run.session_id, run.turn_id) | _usage(run.usage)
        span = tracer.start_span(
            f"invoke_agent {run.agent}",
            ids.parent,
            attributes=attributes | {"perdure.turn.status": run.status},
            start_time=int(run.started_at * 1e9),
        )
        _mark_failed(span, run.error_type)
        span.end(int(run.ended_at * 1e9))

    def _within_turn(self, session: Snapshot) -> Context:
        ids = _TurnIds(session.uid, session.turn.id, session.epoch, session.turn.terms.traceparent)
        trace_id, name = ids.generate_trace_id(), f"invoke_agent {session.head.agent}"
        sampled = (
            self._tracer.sampler.should_sample(ids.parent, trace_id, name).decision
            is Decision.RECORD_AND_SAMPLE
        )
        turn = SpanContext(trace_id, ids.generate_span_id(), True, TraceFlags(int(sampled)))
        return trace.set_span_in_context(NonRecordingSpan(turn), Context())

    def traceparent(self, session: Snapshot) -> str:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._within_turn(session))
        return carrier["traceparent"]

    @contextmanager
    def _span(self, session: Snapshot, operation: str, subject: str, kind: SpanKind) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            self._within_turn(session),
            kind,
            _about(operation, session.turn.agent, session.head.id, session.turn.id),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                _mark_failed(span, type(error).__name__)
                raise

    @contextmanager
    def model(self, session: Snapshot, model: Model, reply: Reply) -> Iterator[None]:
        kind = type(model).__name__
        name = named if isinstance(named := getattr(model, "model", None), str) else kind
        provider = next((known for prefix, known in PROVIDERS.items() if kind.startswith(prefix)), kind)
        with self._span(session, "chat", name, SpanKind.CLIENT) as span:
            span.set_attributes({"gen_ai.request.model": name, "gen_ai.provider.name": provider})
            yield
            finish = reply.finish_reason or "unknown"
            span.set_attributes({**_usage(reply.usage), "gen_ai.response.finish_reasons": [finish]})
            if self._content:
                parts = [{"type": "text", "content": reply.text}]
                message = {"role": "assistant", "parts": parts, "finish_reason": finish}
                span.set_attribute("gen_ai.output.messages", json.dumps([message]))

    @contextmanager
    def tool(self, session: Snapshot, run: ToolRun) -> Iterator[None]:
        with self._span(session, "execute_tool", run.call.name, SpanKind.INTERNAL) as span:
            span.set_attributes({"gen_ai.tool.name": run.call.name, "gen_ai.tool.call.id": run.call.id})
            yield
            assert run.result
            _mark_failed(span, run.result.error_kind)
            if self._content:
                span.set_attribute("gen_ai.tool.call.arguments", json.dumps(run.call.arguments))
                span.set_attribute("gen_ai.tool.call.result", run.result.content)
