"""Metrics, which go wherever the Temporal runtime sends its own, and spans, where OpenTelemetry is set up."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from temporalio.common import MetricMeter

from perdure.memory import ToolResult
from perdure.messages import ToolCall
from perdure.model import Model, Reply
from perdure.store.head import EndedRun
from perdure.store.ledger import Snapshot

if TYPE_CHECKING:
    from perdure.activities.tracing import Tracing


@dataclass
class ToolRun:
    call: ToolCall
    result: ToolResult | None = None


class Telemetry:
    def __init__(self, meter: MetricMeter) -> None:
        count, time_of = meter.create_counter, meter.create_histogram_timedelta
        self._turns = count("perdure_turns", "Turns that ended, by status.")
        self._steps = count("perdure_steps", "Model replies that were kept.")
        self._model_calls = count("perdure_model_calls", "Attempts at a model call, by outcome.")
        self._tokens = count("perdure_tokens", "Tokens that providers reported, by kind.")
        self._tool_calls = count("perdure_tool_calls", "Tool calls, by outcome.")
        self._turn_time = time_of("perdure_turn_duration", "From start or resume to ending.", "duration")
        self._model_time = time_of("perdure_model_duration", "One attempt at a model call.", "duration")
        self._tool_time = time_of("perdure_tool_duration", "One run of a tool's body.", "duration")
        self._tracing: Tracing | None = None

    def _tracer(self) -> "Tracing | None":
        # A host that traces has imported the SDK, and no other should pay for importing it.
        if self._tracing is None and "opentelemetry.sdk.trace" in sys.modules:
            from perdure.activities.tracing import Tracing

            self._tracing = Tracing.if_set_up()
        return self._tracing

    def turn_ended(self, run: EndedRun) -> None:
        labels = {"agent": run.agent, "status": run.status}
        self._turns.add(1, labels)
        self._turn_time.record(timedelta(seconds=max(run.ended_at - run.started_at, 0)), labels)
        if tracing := self._tracer():
            tracing.turn(run)

    def step_kept(self, agent: str) -> None:
        self._steps.add(1, {"agent": agent})

    def tool_answered(self, agent: str, result: ToolResult) -> None:
        name = "" if result.error_kind == "unknown_tool" else result.name  # A model can invent any number.
        self._tool_calls.add(1, {"agent": agent, "tool": name, "outcome": result.error_kind or "ok"})

    def traceparent(self, session: Snapshot) -> str | None:
        """What a sub-agent needs to put its spans under this turn's."""
        tracing = self._tracer()
        return tracing.traceparent(session) if tracing else None

    @contextmanager
    def model_call(self, session: Snapshot, model: Model, reply: Reply) -> Iterator[None]:
        labels, outcome, started = {"agent": session.turn.agent}, "ok", time.monotonic()
        tracing = self._tracer()
        span: AbstractContextManager[None] = (
            tracing.model(session, model, reply) if tracing else nullcontext()
        )
        try:
            with span:
                yield
        except BaseException as error:
            outcome = type(error).__name__ if isinstance(error, Exception) else "stopped"
            raise
        finally:
            self._model_calls.add(1, {**labels, "outcome": outcome})
            self._model_time.record(timedelta(seconds=time.monotonic() - started), labels)
            for kind in ("input", "output", "cached", "reasoning") if reply.usage else ():
                if (tokens := getattr(reply.usage, f"{kind}_tokens")) > 0:
                    self._tokens.add(tokens, {**labels, "kind": kind})

    @contextmanager
    def tool_run(self, session: Snapshot, call: ToolCall) -> Iterator[ToolRun]:
        run, started, tracing = ToolRun(call), time.monotonic(), self._tracer()
        with tracing.tool(session, run) if tracing else nullcontext():
            yield run
        labels = {"agent": session.turn.agent, "tool": call.name}
        self._tool_time.record(timedelta(seconds=time.monotonic() - started), labels)
