"""`agent.run`: one task on a stack that is thrown away."""

import tempfile
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

from perdure.agent import Decider, Runnable
from perdure.approvals import ApprovalRequest
from perdure.calling import call
from perdure.client import Client
from perdure.embedded import local
from perdure.errors import AlreadyDecidedError, ApprovalRequiredError, ConfigurationError
from perdure.events import ApprovalEvent, Event, FinalEvent
from perdure.inputs import message_of
from perdure.principal import Principal


async def events(agent: Runnable, task: str, approve: Decider | None) -> AsyncGenerator[Event]:
    message_of(task, Principal(), {})  # Refuse a bad task before starting a server for it.
    with tempfile.TemporaryDirectory(prefix="perdure-") as folder:
        async with local(agent, path=folder) as client:
            session = client.session(agent)
            try:
                async for event in session.stream(task):
                    yield event
                    if isinstance(event, ApprovalEvent) and event.request.status == "pending":
                        await _decide(client, event.request, approve)
            finally:
                await session.interrupt()  # Nobody will see the rest, so let no more tools start.


async def answer(agent: Runnable, task: str, approve: Decider | None) -> str:
    async with aclosing(events(agent, task, approve)) as stream:
        final = [event async for event in stream if isinstance(event, FinalEvent)][-1]
    if final.error:
        raise final.error.to_error()
    return final.answer


async def _decide(client: Client, request: ApprovalRequest, approve: Decider | None) -> None:
    if approve is None:
        raise ApprovalRequiredError(
            f"The tool {request.tool_name!r} needs approval, and nobody can give it here. "
            "Pass approve= to agent.run, or use a session."
        )
    decision = await call(approve, request)
    if not isinstance(decision, bool | Mapping | None):
        raise ConfigurationError(f"approve= must return True, False or edited arguments: {decision!r}.")
    script = Principal(roles=[request.role] if request.role else [])  # It owns the whole stack.
    with suppress(AlreadyDecidedError):  # It expired meanwhile.
        if isinstance(decision, Mapping):
            await client.approve(request.id, principal=script, arguments=decision)
        else:
            await (client.approve if decision else client.deny)(request.id, principal=script)
