"""A turn's events as AG-UI's."""

import json
from collections.abc import Iterator

from ag_ui import core as ui

from perdure import events as ev
from perdure.approvals import ApprovalRequest
from perdure.memory import TaskStep
from perdure.messages import ToolCall
from perdure.server.protocols.pauses import Pause

ANSWER_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


class Translator:
    """It mirrors the front end's messages, since AG-UI can take text back only by replacing them all."""

    def __init__(self, run: ui.RunAgentInput, turn_id: str, messages: list[ui.Message]) -> None:
        self._run, self._turn_id, self._messages = run, turn_id, list(messages)
        self._step_start = len(messages)
        self._reply: ui.AssistantMessage | None = None
        self._thought: ui.ReasoningMessage | None = None
        self._writing = False

    def start(self) -> Iterator[ui.BaseEvent]:
        run = self._run
        yield ui.RunStartedEvent(
            thread_id=run.thread_id, run_id=run.run_id, protocol_version=ui.PROTOCOL_VERSION
        )
        if len(self._messages) < len(run.messages):
            yield self._keep(run.messages, len(self._messages))

    def translate(self, event: ev.Event | Pause) -> Iterator[ui.BaseEvent]:
        name = f"{self._turn_id}@{event.cursor}"
        if isinstance(event, ev.TextDelta):
            yield from self._write(name, event)
            return
        if isinstance(event, ev.ReasoningDelta):
            yield from self._think(name, event.text)
            return
        yield from self._stop_thinking()
        if self._reply and self._writing:
            self._writing = False
            yield ui.TextMessageEndEvent(message_id=self._reply.id)
        match event:
            case Pause():
                interrupts = [self._interrupt(request, event.cursor) for request in event.requests]
                yield self._finished(ui.RunFinishedInterruptOutcome(interrupts=interrupts))
            case ev.FinalEvent():
                yield self._ending(event)
            case ev.StepReset():
                if len(self._messages) > self._step_start:
                    yield self._keep(self._messages, self._step_start)
                self._reply = None
            case ev.ToolCallEvent(parent_call_id=None):
                yield from self._call(name, event.tool_call)
            case ev.ToolResultEvent(parent_call_id=None, result=result):
                call_id, content = result.tool_call_id, result.content
                self._messages.append(ui.ToolMessage(id=name, tool_call_id=call_id, content=content))
                yield ui.ToolCallResultEvent(message_id=name, tool_call_id=call_id, content=content)
            case ev.StepEvent(step=step):
                if isinstance(step, TaskStep):
                    self._messages.append(ui.UserMessage(id=name, content=step.task))
                    yield ui.MessagesSnapshotEvent(messages=self._messages)
                self._reply, self._step_start = None, len(self._messages)
            case ev.TurnStarted():
                pass
            case _:
                yield ui.CustomEvent(name=f"perdure.{event.type}", value=event.model_dump(mode="json"))

    def _keep(self, messages: list[ui.Message], count: int) -> ui.BaseEvent:
        """Clients keep the reasoning that a snapshot leaves out, so that is emptied instead."""
        emptied = [
            each.model_copy(update={"content": ""}) for each in messages[count:] if each.role == "reasoning"
        ]
        self._messages = [*messages[:count], *emptied]
        return ui.MessagesSnapshotEvent(messages=self._messages)

    def _replying(self, name: str) -> ui.AssistantMessage:
        if not self._reply:
            self._reply = ui.AssistantMessage(id=name)
            self._messages.append(self._reply)
        return self._reply

    def _write(self, name: str, delta: ev.TextDelta) -> Iterator[ui.BaseEvent]:
        yield from self._stop_thinking()
        reply = self._replying(name)
        if not self._writing:
            self._writing = True
            yield ui.TextMessageStartEvent(message_id=reply.id, role="assistant", name=delta.agent_name)
        reply.content = (reply.content or "") + delta.text
        yield ui.TextMessageContentEvent(message_id=reply.id, delta=delta.text)

    def _think(self, name: str, text: str) -> Iterator[ui.BaseEvent]:
        if not self._thought:
            self._thought = ui.ReasoningMessage(id=name, content="")
            self._messages.append(self._thought)
            yield ui.ReasoningStartEvent(message_id=name)
            yield ui.ReasoningMessageStartEvent(message_id=name)
        self._thought.content += text
        yield ui.ReasoningMessageContentEvent(message_id=self._thought.id, delta=text)

    def _stop_thinking(self) -> Iterator[ui.BaseEvent]:
        if thought := self._thought:
            self._thought = None
            yield ui.ReasoningMessageEndEvent(message_id=thought.id)
            yield ui.ReasoningEndEvent(message_id=thought.id)

    def _call(self, name: str, call: ToolCall) -> Iterator[ui.BaseEvent]:
        reply, arguments = self._replying(name), json.dumps(call.arguments, ensure_ascii=False)
        made = ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.name, arguments=arguments))
        reply.tool_calls = [*(reply.tool_calls or ()), made]
        yield ui.ToolCallStartEvent(
            tool_call_id=call.id, tool_call_name=call.name, parent_message_id=reply.id
        )
        yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=arguments)
        yield ui.ToolCallEndEvent(tool_call_id=call.id)

    def _interrupt(self, request: ApprovalRequest, cursor: str) -> ui.Interrupt:
        """Its id holds all that any server needs to carry on."""
        return ui.Interrupt(
            id=f"{request.id}:{cursor}:{self._turn_id}",
            reason="tool_call",
            message=f"Approve the call to {request.tool_name}?",
            tool_call_id=request.call_id,
            response_schema=ANSWER_SCHEMA,
            expires_at=request.expires_at.isoformat() if request.expires_at else None,
            metadata={"approval": request.model_dump(mode="json")},
        )

    def _ending(self, final: ev.FinalEvent) -> ui.BaseEvent:
        usage = None
        if used := final.usage:
            counts = ui.TokenUsage(
                input_tokens=used.input_tokens,
                output_tokens=used.output_tokens,
                total_tokens=used.total_tokens,
                reasoning_tokens=used.reasoning_tokens,
                cached_input_tokens=used.cached_tokens,
            )
            usage = [counts]
        if final.error:
            return ui.RunErrorEvent(message=final.error.message, code=final.error.type, usage=usage)
        if final.status == "interrupted":
            return self._finished(ui.RunFinishedCancelledOutcome(), usage)
        return self._finished(ui.RunFinishedSuccessOutcome(), usage, final.answer)

    def _finished(
        self,
        outcome: ui.RunFinishedOutcome,
        usage: list[ui.TokenUsage] | None = None,
        result: str | None = None,
    ) -> ui.BaseEvent:
        run = self._run
        return ui.RunFinishedEvent(
            thread_id=run.thread_id, run_id=run.run_id, outcome=outcome, usage=usage, result=result
        )
