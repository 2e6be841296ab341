"""A turn as an A2A task. It is folded from events each time, so there is no task store."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing

from a2a import types as a2a
from a2a.utils.errors import TaskNotFoundError
from google.protobuf.json_format import ParseDict

from perdure import events as ev
from perdure.server.protocols.pauses import Pause, so_far, until_pause
from perdure.session import Session
from perdure.turn import Turn

State = a2a.TaskState
ENDINGS = {
    "completed": State.TASK_STATE_COMPLETED,
    "max_steps": State.TASK_STATE_COMPLETED,
    "interrupted": State.TASK_STATE_CANCELED,
    "failed": State.TASK_STATE_FAILED,
}


def ids_in(task_id: str) -> tuple[str, str]:
    """The session and the turn. A2A names a task without its context, so its id holds both."""
    try:
        session_id, turn_id = base64.urlsafe_b64decode(task_id + "==").decode().split("\n")
    except ValueError:
        raise TaskNotFoundError from None
    return session_id, turn_id


class Task:
    """Its one artifact is the text of the latest reply, and so in the end the answer."""

    def __init__(self, session: Session, turn: Turn) -> None:
        self.session, self.turn = session, turn
        self.id = base64.urlsafe_b64encode(f"{session.id}\n{turn.id}".encode()).decode().rstrip("=")
        self.status = a2a.TaskStatus(state=State.TASK_STATE_SUBMITTED)
        self._chunks: list[str] = []
        self._appending = False
        self._cursor: str | None = None

    @property
    def ended(self) -> bool:
        return self.status.state in ENDINGS.values()

    def snapshot(self) -> a2a.Task:
        artifacts = [self._artifact("".join(self._chunks))] if self._chunks else []
        return a2a.Task(id=self.id, context_id=self.session.id, status=self.status, artifacts=artifacts)

    async def catch_up(self) -> None:
        async for item in so_far(self.session, self.turn, self._cursor):
            self._take(item)

    async def updates(self) -> AsyncGenerator[a2a.StreamResponse]:
        """The task as it is, then each change until it ends or needs a decision."""
        yield a2a.StreamResponse(task=self.snapshot())
        if not self.ended:
            async with aclosing(until_pause(self.session, self.turn, self._cursor)) as items:
                async for item in items:
                    for update in self._take(item):
                        yield update

    async def settle(self) -> None:
        async for _ in self.updates():
            pass

    def _take(self, item: ev.Event | Pause) -> list[a2a.StreamResponse]:
        self._cursor = item.cursor
        match item:
            case ev.TextDelta():
                return [self._write(item.text)]
            case ev.StepReset() if self._appending:
                self._appending = False
                return [self._write("")]
            case ev.StepEvent():
                self._appending = False
            case ev.TurnStarted() | ev.ApprovalEvent():
                return [self._move(State.TASK_STATE_WORKING)]
            case ev.ToolCallEvent(tool_call=call):
                return [self._move(State.TASK_STATE_WORKING, f"Calling {call.name}.")]
            case Pause(requests=requests):
                names = ", ".join(request.tool_name for request in requests)
                data = [ParseDict({"data": each.model_dump(mode="json")}, a2a.Part()) for each in requests]
                return [self._move(State.TASK_STATE_INPUT_REQUIRED, f"Waiting for approval: {names}.", *data)]
            case ev.FinalEvent():
                self._appending = bool(self._chunks) and "".join(self._chunks) == item.answer
                last = self._write("" if self._appending else item.answer, last=True)
                cause = f"{item.error.type}: {item.error.message}" if item.error else None
                return [last, self._move(ENDINGS[item.status], cause)]
        return []

    def _artifact(self, text: str) -> a2a.Artifact:
        return a2a.Artifact(artifact_id="answer", name="answer", parts=[a2a.Part(text=text)])

    def _write(self, text: str, *, last: bool = False) -> a2a.StreamResponse:
        append, self._appending = self._appending, True
        if not append:
            self._chunks.clear()
        self._chunks.append(text)
        update = a2a.TaskArtifactUpdateEvent(
            task_id=self.id,
            context_id=self.session.id,
            artifact=self._artifact(text),
            append=append,
            last_chunk=last,
        )
        return a2a.StreamResponse(artifact_update=update)

    def _move(self, state: a2a.TaskState, text: str | None = None, *parts: a2a.Part) -> a2a.StreamResponse:
        self.status = a2a.TaskStatus(state=state)
        if text:
            message = a2a.Message(
                message_id=f"{self.id}@{self._cursor}",
                task_id=self.id,
                context_id=self.session.id,
                role=a2a.Role.ROLE_AGENT,
                parts=[a2a.Part(text=text), *parts],
            )
            self.status.message.CopyFrom(message)
        update = a2a.TaskStatusUpdateEvent(task_id=self.id, context_id=self.session.id, status=self.status)
        return a2a.StreamResponse(status_update=update)
