"""Keeping a request well formed, wherever a hook has cut the conversation."""

from copy import deepcopy
from typing import Any

from perdure.errors import AgentCodeError
from perdure.messages import ChatMessage

OMITTED = "[This result is left out.]"
EARLIER = "[The earlier conversation is left out.]"


def copied(messages: list[ChatMessage]) -> list[ChatMessage]:
    """For a hook, whose edits must not reach the worker's cache. Plain text cannot be edited in place."""
    return [deepcopy(m) if m.tool_calls or m.attachments or m.provider_data else m for m in messages]


def repaired(messages: Any, source: str) -> list[ChatMessage]:
    """Give each call exactly one result, right after it, and have a user speak first."""
    if not isinstance(messages, list | tuple) or not all(isinstance(m, ChatMessage) for m in messages):
        raise AgentCodeError(f"{source} must return a list of ChatMessage, not {type(messages).__name__}.")
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    whole: list[ChatMessage] = []
    for message in messages:
        if message.role != "tool":
            whole.append(message)
            whole += [
                results.get(call.id) or ChatMessage("tool", OMITTED, tool_call_id=call.id, name=call.name)
                for call in message.tool_calls
            ]
    first = next((index for index, message in enumerate(whole) if message.role != "system"), len(whole))
    if first == len(whole) or whole[first].role != "user":
        whole.insert(first, ChatMessage("user", EARLIER))
    return whole
