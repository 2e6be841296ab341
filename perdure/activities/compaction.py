"""Compaction: a shorter conversation stands for the old one in the prompt. The record stays whole."""

import json
from functools import partial

from perdure.activities.attempt import Attempt, Record
from perdure.errors import ModelContextLengthError
from perdure.messages import ChatMessage
from perdure.model import Model
from perdure.plans import preview
from perdure.prompts import copied, repaired
from perdure.store import replies

SUMMARY = "Summary of the conversation so far:\n"
INSTRUCTIONS = (
    "Summarise this part of a conversation for the assistant who will carry it on. Keep the user's goals, "
    "facts, names, numbers and decisions, which tool calls took effect, and what is left to do. Be brief."
)
KEPT_SHARE = 0.25
MAX_SPLITS = 8


async def compact(attempt: Attempt) -> Record:
    messages, hook = await attempt.conversation(), attempt.member.agent.compaction_hook
    shorter: list[ChatMessage] | None = None
    if hook:
        given = await attempt.hook("compaction_hook", hook, copied(messages))
        if isinstance(given, str):
            shorter = _around(given, messages, len(messages))
        elif given is not None and given != messages:
            shorter = repaired(given, "compaction_hook")
    elif attempt.session.turn.effort.overflowed and len(messages) > 1:
        cut, model = _cut(messages), await attempt.member.model(await attempt.context())
        summary = await _summarise(attempt, model, "\n\n".join(map(_as_text, messages[:cut])))
        shorter = _around(summary, messages, cut)
    if shorter:
        attempt.preview = preview(f"{len(messages)} messages became {len(shorter)}. {shorter[0].content}")
    return partial(replies.compact, messages=shorter)


def _cut(messages: list[ChatMessage]) -> int:
    """Where the recent part begins, which stays as it is. It never parts a call from its results."""
    sizes = [len(_as_text(message)) for message in messages]
    room, cut = sum(sizes) * KEPT_SHARE, len(messages)
    for index in range(len(messages) - 1, 0, -1):
        room -= sizes[index]
        if room < 0:
            break
        if messages[index].role != "tool":
            cut = index
    return cut


def _around(summary: str, messages: list[ChatMessage], cut: int) -> list[ChatMessage]:
    """The summary, the user's latest message if it fell before the cut, and what follows the cut."""
    asked = [i for i, m in enumerate(messages) if m.role == "user" and not m.content.startswith(SUMMARY)]
    task = [messages[index] for index in asked[-1:] if index < cut]
    return [ChatMessage("user", SUMMARY + summary), *task, *messages[cut:]]


def _as_text(message: ChatMessage) -> str:
    calls = [f"\ncalls {c.name}({json.dumps(c.arguments, ensure_ascii=False)})" for c in message.tool_calls]
    return f"{message.name or message.role}: {message.content}{''.join(calls)}"


async def _summarise(attempt: Attempt, model: Model, text: str, splits: int = 0) -> str:
    """What was too long to answer may be too long to summarise, and is then taken in halves."""
    try:
        request = [ChatMessage("system", INSTRUCTIONS), ChatMessage("user", text)]
        return (await attempt.ask(model, request, show=False)).text
    except ModelContextLengthError:
        if splits == MAX_SPLITS:
            raise
    middle = len(text) // 2
    return "\n".join(
        [await _summarise(attempt, model, half, splits + 1) for half in (text[:middle], text[middle:])]
    )
