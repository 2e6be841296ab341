"""Events for a terminal."""

import json
import re
import sys
from collections.abc import AsyncIterable
from typing import TextIO

from perdure import events as ev
from perdure.memory import TaskStep
from perdure.text import shorten

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Show control characters instead of letting a model's text drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def note_for(event: ev.Event) -> str | None:
    """One line for an event other than text, if it deserves one."""
    match event:
        case ev.ToolCallEvent(tool_call=call):
            note = f"-> {call.name}({json.dumps(call.arguments, ensure_ascii=False)})"
        case ev.ToolResultEvent(result=result):
            note = f"<- {result.name}{f' [{result.error_kind}]' if result.is_error else ''}: {result.content}"
        case ev.ToolProgressEvent():
            note = f".. {event.message}"
        case ev.ApprovalEvent(request=request):
            note = f"[approval of {request.tool_name}: {request.status}]"
        case ev.StepEvent(step=TaskStep(task=task)):
            note = f"[steered: {task}]"
        case ev.TransferEvent():
            note = f"[{event.agent_name} hands over to {event.target_agent}]"
        case ev.FinalEvent() if event.status != "completed":
            note = f"[{event.status}]"
        case _:
            return None
    return ("   " if event.parent_call_id else "") + inert(" ".join(shorten(note, 300).split()))


class EventPrinter:
    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file or sys.stdout
        self._mid_line = self._shown = False

    def print(self, event: ev.Event) -> None:
        if isinstance(event, ev.TextDelta):
            self._file.write(inert(event.text))
            self._mid_line, self._shown = not event.text.endswith("\n"), True
        elif isinstance(event, ev.StepReset) and self._shown:
            self._line("[that reply was dropped; starting again]")
        elif (note := note_for(event)) or isinstance(event, ev.StepEvent):
            self._line(note)
        self._file.flush()

    def _line(self, text: str | None) -> None:
        self._file.write("\n" * self._mid_line + (f"{text}\n" if text else ""))
        self._mid_line = self._shown = False


async def print_events(stream: AsyncIterable[ev.Event], *, file: TextIO | None = None) -> str:
    """Print a turn's events as they come, and return its answer. A failed turn raises its error."""
    printer, final = EventPrinter(file), None
    async for event in stream:
        printer.print(event)
        final = event if isinstance(event, ev.FinalEvent) else final
    if final and final.error:
        raise final.error.to_error()
    return final.answer if final else ""
