"""Output for people. What users and models wrote is never read as markup or as terminal codes."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from perdure import events as ev
from perdure.memory import ActionStep, Step, TaskStep
from perdure.printing import inert, note_for

PROMPT = "you> "
UNLIMITED = 100_000


def plain(value: object, style: str = "") -> Text:
    return Text(inert(str(value)), style)


def local_time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}" if moment else ""


class Screen:
    """Standard output, on which text streams and whole lines go between it."""

    def __init__(self) -> None:
        # A pipe has no width, and wrapped lines would defeat grep.
        width = None if sys.stdout.isatty() else UNLIMITED
        self.console = Console(markup=False, emoji=False, highlight=False, width=width)
        self._mid_line = self._reply_shown = False

    def text(self, text: str) -> None:
        if text:
            print(inert(text), end="", flush=True)
            self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        self.text("\n" * self._mid_line)

    def line(self, text: str = "", style: str = "") -> None:
        self.end_line()
        self.console.print(plain(text, style), soft_wrap=True)

    def table(self, columns: Sequence[str | Column], rows: Iterable[Iterable[object]]) -> None:
        """A cell that is too wide folds, since half an id or half an argument would mislead."""
        folding = (Column(each, overflow="fold") if isinstance(each, str) else each for each in columns)
        table = Table(*folding, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*map(plain, row))
        self.end_line()
        self.console.print(table)

    def event(self, event: ev.Event) -> None:
        match event:
            case ev.TextDelta():
                self.text(event.text)
                self._reply_shown = True
            case ev.StepReset() if self._reply_shown:
                self.line("[that reply was dropped; starting again]", "yellow")
            case ev.TurnStarted(resumed=True):
                self.line("[resumed]", "yellow")
            case ev.TurnStarted(message=message) | ev.StepEvent(step=TaskStep(task=message)):
                self.line(PROMPT + message, "bold")
            case ev.StepEvent():
                self.end_line()
            case _:
                if note := note_for(event):
                    self.line(note, "yellow" if isinstance(event, ev.FinalEvent) else "dim")
        self._reply_shown &= not isinstance(event, ev.StepReset | ev.StepEvent | ev.FinalEvent)

    def steps(self, steps: Iterable[Step]) -> None:
        """A record, as it looked while it streamed."""
        for step in steps:
            for event in _replayed(step):
                self.event(event)


def _replayed(step: Step) -> Iterator[ev.Event]:
    if not isinstance(step, TaskStep):
        yield ev.TextDelta(text=step.model_message.content)
        if step.interrupted:
            yield ev.FinalEvent(answer="", status="interrupted")
    if isinstance(step, ActionStep):
        yield from (ev.ToolCallEvent(tool_call=call) for call in step.tool_calls)
        yield from (ev.ToolResultEvent(result=result) for result in step.tool_results)
    yield ev.StepEvent(step=step)
