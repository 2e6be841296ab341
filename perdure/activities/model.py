"""The model call: build the prompt, stream the reply, and judge it."""

from dataclasses import replace
from functools import partial

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from perdure.activities.attempt import Attempt, Record
from perdure.agent import Agent
from perdure.errors import ModelOutputError, explain
from perdure.messages import ChatMessage
from perdure.model import Reply, UnreadableReplyError, new_call_id
from perdure.plans import preview
from perdure.prompts import copied, repaired
from perdure.results import unfenced
from perdure.store import inbox, persist, replies
from perdure.store.head import Effort
from perdure.text import shorten, well_formed

LAST_CALL = "You have used all your steps and can call no more tools. Give your best answer now."
MAX_CALL_ID = 200


async def call_model(attempt: Attempt) -> Record:
    member, session = attempt.member, attempt.session
    agent, effort = member.agent, session.turn.effort
    context = await attempt.context()
    extra = await persist(lambda: inbox.dynamic_context(attempt.runtime.store.db, session))
    system = well_formed(await member.system_prompt(session.head, context, extra))
    messages = [*([ChatMessage("system", system)] if system else []), *await attempt.conversation()]
    if agent.context_manager:
        seen = await attempt.hook("context_manager", agent.context_manager, copied(messages))
        messages = repaired(seen, "context_manager")
    tools = {} if effort.last else await member.tools(session.head)
    model = await member.model(context)
    try:
        definitions = [tool.definition for tool in tools.values()]
        reply = await attempt.ask(model, messages + _notes(effort), definitions, show=True)
        message = _usable(reply, agent, effort)
    except UnreadableReplyError as fault:
        attempt.preview = preview(f"Discarded. {fault}")
        return partial(replies.discard, fault=well_formed(shorten(str(fault), 4000)))
    attempt.preview = preview(message.content)
    attempt.runtime.telemetry.step_kept(agent.name)
    sequential = not agent.parallel_tools or any(
        not tools[call.name].parallel_safe for call in message.tool_calls if call.name in tools
    )
    return partial(replies.accept, message=message, finish_reason=reply.finish_reason, sequential=sequential)


def _notes(effort: Effort) -> list[ChatMessage]:
    """What the model is told on this call only."""
    notes = [f"Your last reply was discarded. {fault} Try again." for fault in effort.faults[-1:]]
    return [ChatMessage("user", note) for note in (*notes, *([LAST_CALL] if effort.last else []))]


def _usable(reply: Reply, agent: Agent, effort: Effort) -> ChatMessage:
    if effort.last or reply.finish_reason == "content_filter":
        reply.drop_calls()
    message = reply.message()
    if reply.finish_reason == "content_filter" and not message.content:
        raise ModelOutputError("The provider's content filter blocked the prompt or the reply.")
    try:
        to_json(message.provider_data)
    except PydanticSerializationError as error:
        raise ModelOutputError(f"The model's provider_data is not JSON: {error}") from None
    if agent.output_adapter and not message.tool_calls:
        try:
            agent.output_adapter.validate_json(unfenced(message.content))
        except ValidationError as error:
            raise UnreadableReplyError(
                f"The answer {shorten(message.content, 2000)!r} does not fit the schema: {explain(error)}."
            ) from None
    # Ids and names become keys in the store and in Temporal, which cannot hold just any text.
    calls = [
        replace(
            call,
            id=call.id if call.id.isprintable() and len(call.id) <= MAX_CALL_ID else new_call_id(),
            name=call.name.replace("\0", "_")[:MAX_CALL_ID],
        )
        for call in message.tool_calls
    ]
    return replace(message, tool_calls=calls)
