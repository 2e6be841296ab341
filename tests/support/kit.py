"""Helpers that tests share."""

import asyncio
import inspect
import os
from pathlib import Path

from perdure import (
    ActionStep,
    ChatMessage,
    FinalEvent,
    StepEvent,
    StepReset,
    TaskStep,
    TextDelta,
    ToolCall,
)
from perdure.model import new_call_id


async def until(condition, timeout=60):
    """Wait until a sync or async condition gives something true, and return that."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


async def until_status(session, wanted):
    async def reached():
        return await session.status() == wanted

    await until(reached)


async def next_event(events, kind):
    return await anext(event async for event in events if isinstance(event, kind))


def call(tool, /, **arguments):
    return ToolCall(new_call_id(), tool, arguments)


def results_of(memory):
    return [result for step in memory.steps if isinstance(step, ActionStep) for result in step.tool_results]


def shown(events):
    """Fold events as a viewer would: the text of each reply, and of the one under way."""
    texts, text = [], ""
    for event in events:
        if isinstance(event, TextDelta):
            text += event.text
        elif isinstance(event, StepReset):
            text = ""
        elif isinstance(event, StepEvent | FinalEvent):
            texts, text = [*texts, text], ""
    return [text for text in [*texts, text] if text]


def stored(memory):
    """The same, from the record."""
    replies = (step.model_message.content for step in memory.steps if not isinstance(step, TaskStep))
    return [text for text in replies if text]


def assert_well_formed(messages: list[ChatMessage]):
    """Each call has exactly one result, right after it and in order, and a user spoke first."""
    due, seen = [], set()
    assert next(message for message in messages if message.role != "system").role == "user"
    for message in messages:
        if message.role == "tool":
            assert due and due.pop(0) == message.tool_call_id, messages
        else:
            assert not due, messages
            due = [each.id for each in message.tool_calls]
            assert seen.isdisjoint(due) and len(set(due)) == len(due), messages
            seen.update(due)
    assert not due, messages


async def history_of(temporal, workflow_id):
    return (await temporal.get_workflow_handle(workflow_id).fetch_history()).events


def activity_names(history):
    scheduled = (event.activity_task_scheduled_event_attributes for event in history)
    return [each.activity_type.name for each in scheduled if each.activity_type.name]


class Effects:
    """Side effects and gates in files, which outlive any worker process."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ["EFFECTS"])
        self.folder.mkdir(exist_ok=True)

    def record(self, line):
        with open(self.folder / "log", "a") as log:
            log.write(f"{line}\n")

    def lines(self):
        log = self.folder / "log"
        return log.read_text().splitlines() if log.exists() else []

    async def seen(self, line):
        await until(lambda: line in self.lines())

    def open(self, gate):
        (self.folder / gate).touch()

    async def wait_for(self, gate):
        await until((self.folder / gate).exists, timeout=110)
