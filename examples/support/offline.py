"""A few rules that stand in for each model when PERDURE_MODEL is not set."""

import json
import re
from itertools import takewhile

from perdure import ChatMessage, ToolCall
from perdure.testing import ScriptedModel

QUEUES = {"refunds": "refund|charged", "delivery": "parcel|arrive", "accounts": "password|log in"}


def _this_turn(messages: list[ChatMessage]) -> list[ChatMessage]:
    """All since the last answer, newest first."""
    return list(takewhile(lambda message: message.role != "assistant" or message.tool_calls, messages[::-1]))


@ScriptedModel
def support(messages: list[ChatMessage]) -> str | ToolCall:
    said = " ".join(message.content for message in _this_turn(messages) if message.role == "user")
    if not (named := re.search(r"\b\d{4}\b", said)):  # The newest number wins, so a correction does.
        return "Ask me about an order from 1001 to 1004, or for a refund of one."
    number, last = int(named[0]), messages[-1]
    if last.role == "user":
        return ToolCall("", "find_order", {"order": number})
    if last.is_error or last.name == "refund":
        return f"{'Sorry' if last.is_error else 'Done'}. {last.content}"

    found = next(message for message in reversed(messages) if message.name == "find_order")
    order, _ = json.JSONDecoder().raw_decode(found.content)  # A repeated call has a warning after its JSON.
    if order["refunded"] or "refund" not in said.lower():
        return f"Your {order['item']} cost ${order['price']}, and we have refunded ${order['refunded']}."
    if last is found:
        question = f"May we refund an order that came {order['days_since_delivery']} days ago?"
        return ToolCall("", "policy_expert", {"task": question})
    if last.content.startswith("Yes"):
        return ToolCall("", "refund", {"order": number, "amount": order["price"]})
    return last.content


@ScriptedModel
def policy_expert(messages: list[ChatMessage]) -> str | ToolCall:
    if messages[-1].role == "user":
        return ToolCall("", "read_policy")
    age, limit = (int(days) for message in messages for days in re.findall(r"(\d+) days", message.content))
    return f"{'Yes' if age <= limit else 'No'}. The limit is {limit} days, and it has been {age}."


@ScriptedModel
def triage(messages: list[ChatMessage]) -> str:
    ticket = messages[-1].content.lower()
    queue = next((queue for queue, words in QUEUES.items() if re.search(words, ticket)), "other")
    return json.dumps({"queue": queue, "urgent": bool(re.search("today|twice", ticket))})
