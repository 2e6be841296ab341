"""A2A's JSON-RPC methods. The SDK's own handler keeps tasks in its process, which ours cannot."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from a2a import types as a2a
from a2a.utils import errors as faults
from a2a.utils.constants import VERSION_HEADER
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.message import Message
from litestar import Response
from pydantic import ValidationError

from perdure.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    PerdureError,
    explain,
)
from perdure.messages import MEDIA_TYPES
from perdure.principal import checked_id
from perdure.server.access import request_info
from perdure.server.bodies import Decision, RpcRequest, attachment_of
from perdure.server.problems import Problem, describe
from perdure.server.protocols.a2a_tasks import Task, ids_in
from perdure.server.routing import Caller
from perdure.server.sessions import apply_decision
from perdure.server.streams import EventStream, frame
from perdure.server.turns import session_for

M = TypeVar("M", bound=Message)

CANCEL_SECONDS = 10
"""A running tool is let finish. If that takes longer, the caller gets a task that is still working."""


class _Answer(Decision):
    id: str


class Call:
    def __init__(self, caller: Caller, agent: str, request: RpcRequest) -> None:
        self._caller, self._agent, self._request = caller, agent, request

    async def respond(self) -> Response[Any]:
        try:
            result = await self._dispatch()
        except faults.A2AError as fault:
            return Response(self._failure(type(fault), fault.message))
        except PerdureError as error:
            status, problem = describe(error)
            kind = faults.InvalidParamsError if status < 500 else faults.InternalError
            return Response(self._failure(kind, problem.error.message))
        return Response(self._reply(result=MessageToDict(result))) if isinstance(result, Message) else result

    async def _dispatch(self) -> Message | EventStream:
        version = self._caller.request.headers.get(VERSION_HEADER) or "1.0"
        if version.partition(".")[0] != "1":
            raise faults.VersionNotSupportedError("This agent speaks A2A 1.0.")
        match method := self._request.method:
            case "SendMessage":
                asked = self._params(a2a.SendMessageRequest())
                task = await self._send(asked)
                wait = task.catch_up if asked.configuration.return_immediately else task.settle
                await self._caller.service.while_wanted(self._caller.request.receive, wait())
                return a2a.SendMessageResponse(task=task.snapshot())
            case "SendStreamingMessage":
                return self._stream(await self._send(self._params(a2a.SendMessageRequest())))
            case "GetTask":
                return (await self._find(self._params(a2a.GetTaskRequest()).id)).snapshot()
            case "SubscribeToTask":
                return self._stream(await self._unfinished(self._params(a2a.SubscribeToTaskRequest()).id))
            case "CancelTask":
                return await self._cancel(await self._find(self._params(a2a.CancelTaskRequest()).id))
            case "ListTasks" | "GetExtendedAgentCard":
                raise faults.UnsupportedOperationError(f"This agent does not offer {method}.")
        if "PushNotification" in method:
            raise faults.PushNotificationNotSupportedError
        raise faults.MethodNotFoundError(f"A2A 1.0 has no method {method[:80]!r}.")

    def _params(self, into: M) -> M:
        try:
            return ParseDict(self._request.params, into, ignore_unknown_fields=True)
        except (ParseError, OverflowError) as error:
            raise InvalidInputError(f"The params are wrong: {error}") from None

    async def _find(self, task_id: str) -> Task:
        session_id, turn_id = ids_in(task_id)
        try:
            session = self._caller.session(self._agent, session_id)
            task = Task(session, session.turn(turn_id))
            await task.catch_up()
        except (NotFoundError, ConflictError, InvalidInputError):
            raise faults.TaskNotFoundError from None
        return task

    async def _unfinished(self, task_id: str) -> Task:
        if (task := await self._find(task_id)).ended:
            raise faults.UnsupportedOperationError("The task has ended. Send a new message in its context.")
        return task

    async def _send(self, asked: a2a.SendMessageRequest) -> Task:
        message = asked.message
        if asked.configuration.HasField("task_push_notification_config"):
            raise faults.PushNotificationNotSupportedError
        if message.task_id:
            return await self._decide(await self._unfinished(message.task_id), message)
        turn_id, texts, attachments = checked_id("messageId", message.message_id), [], []
        for part in message.parts:
            match part.WhichOneof("content"):
                case "text":
                    texts.append(part.text)
                case "data":
                    texts.append(json.dumps(MessageToDict(part.data), ensure_ascii=False))
                case "raw" if part.media_type in MEDIA_TYPES:
                    attachments.append(attachment_of(part.raw, part.media_type, part.filename or None))
                case _:
                    kinds = ", ".join(MEDIA_TYPES)
                    raise faults.ContentTypeNotSupportedError(f"A part must be text, data or raw {kinds}.")
        session = self._caller.session(self._agent, message.context_id or session_for(self._agent, turn_id))
        request = request_info(self._caller.request)
        turn = await session.send("\n".join(texts), id=turn_id, attachments=attachments, request=request)
        return Task(session, turn)

    async def _decide(self, task: Task, message: a2a.Message) -> Task:
        try:
            data = (MessageToDict(part.data) for part in message.parts if part.HasField("data"))
            answers = [_Answer.model_validate(each) for each in data]
        except ValidationError as error:
            raise InvalidInputError(f"A decision is wrong: {explain(error)}.") from None
        waiting = {request.id for request in await task.session.approvals()}
        if not (answers and all(answer.id in waiting for answer in answers)):
            raise InvalidInputError(
                'A message to a task decides its waiting calls, with data parts like {"id": ID, "decision": '
                '"approve"}. For anything else, leave out taskId.'
            )
        for answer in answers:
            await apply_decision(self._caller, answer.id, answer)
        await task.catch_up()
        return task

    async def _cancel(self, task: Task) -> a2a.Task:
        if await task.turn.interrupt():
            with suppress(TimeoutError, PerdureError):
                await task.turn.result(timeout=CANCEL_SECONDS)
        elif await task.turn.status() != "interrupted":
            raise faults.TaskNotCancelableError("Only a running task can be cancelled.")
        await task.catch_up()
        return task.snapshot()

    def _stream(self, task: Task) -> EventStream:
        async def frames() -> AsyncGenerator[str]:
            async with aclosing(task.updates()) as updates:
                async for update in updates:
                    yield frame(json.dumps(self._reply(result=MessageToDict(update))))

        def failed(problem: Problem) -> str:
            return frame(
                json.dumps(self._failure(faults.InternalError, problem.error.message)), event="error"
            )

        return EventStream(self._caller.service, frames(), on_error=failed, reconnects=False)

    def _reply(self, **outcome: Any) -> dict[str, Any]:
        return {"jsonrpc": "2.0", "id": self._request.id, **outcome}

    def _failure(self, kind: type[faults.A2AError], message: str) -> dict[str, Any]:
        return self._reply(error={"code": faults.JSON_RPC_ERROR_CODE_MAP[kind], "message": message})
