"""The calls that `check_model` makes, and what it notes about each."""

import asyncio
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from perdure.messages import ChatMessage, Delta, ToolDefinition
from perdure.model import Model, Reply
from perdure.testing.recording import Exchange, RecordingTransport, ReplayTransport

Factory = Callable[[httpx.AsyncBaseTransport], Model]

INSTRUCTIONS = "You are a helpful assistant"
FORECAST = "Sunny and 21 degrees"
FOREIGN = "another-adapters-data"
WEATHER = ToolDefinition(
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
_COUNT_FIELD = re.compile(r'"\w*(usage|tokens|count)\w*"(?=\s*:)', re.IGNORECASE)


@dataclass
class Trial:
    """One call of `stream`. `message` is None if the call failed or its deltas make no message."""

    name: str
    messages: list[ChatMessage]
    tools: list[ToolDefinition]
    deltas: list[Any] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    message: ChatMessage | None = None
    error: Exception | None = None
    changed_inputs: bool = False

    @property
    def sent(self) -> str:
        return "".join(exchange.request for exchange in self.exchanges)

    @property
    def real_deltas(self) -> list[Delta]:
        return [delta for delta in self.deltas if isinstance(delta, Delta)]


@dataclass
class Trials:
    """Three calls to the backend, then calls that meet altered copies of its replies and made-up faults.

    A trial is None if it could not be made. An adapter that does not use the transport meets no faults.
    """

    text: Trial
    tool: Trial | None = None
    follow_up: Trial | None = None
    foreign: Trial | None = None
    bytewise: Trial | None = None
    uncounted: Trial | None = None
    cut: Trial | None = None
    unreachable: Trial | None = None
    refused: dict[int, Trial] = field(default_factory=dict)

    @property
    def real(self) -> list[Trial]:
        return [trial for trial in (self.text, self.tool, self.follow_up) if trial]

    @property
    def answered(self) -> list[Trial]:
        return [trial for trial in self.real if trial.message]


async def run_trials(
    factory: Factory, backend: RecordingTransport, *, with_tools: bool, timeout: float
) -> Trials:
    model, system = factory(backend), ChatMessage("system", f"{INSTRUCTIONS}.")

    async def real(name: str, messages: list[ChatMessage], tools: list[ToolDefinition]) -> Trial:
        return await _run(Trial(name, messages, tools), model, backend, timeout)

    async def again(name: str, like: Trial, transport: httpx.AsyncBaseTransport) -> Trial:
        recorder = RecordingTransport(transport=transport)
        return await _run(Trial(name, like.messages, like.tools), factory(recorder), recorder, timeout)

    text = await real("the text call", [system, ChatMessage("user", "Say hello in one short sentence.")], [])
    trials = Trials(text)
    if with_tools and text.message:
        asked = [system, ChatMessage("user", "What is the weather in Paris? Use the tool.")]
        trials.tool = await real("the tool call", asked, [WEATHER])
        if (reply := trials.tool.message) and reply.tool_calls:
            results = [
                ChatMessage("tool", FORECAST, tool_call_id=c.id, name=c.name) for c in reply.tool_calls
            ]
            trials.follow_up = await real("the follow-up", [*asked, reply, *results], [WEATHER])
    if not text.message or not text.exchanges:
        return trials

    *before, last = text.exchanges

    def replying(body: str) -> ReplayTransport:
        return ReplayTransport([*before, last.model_copy(update={"body": body})])

    earlier = replace(text.message, provider_data={FOREIGN: {"data": FOREIGN}})
    mixed = replace(text, messages=[*text.messages, earlier, ChatMessage("user", "Again, please.")])
    trials.foreign = await again("a call with another adapter's data", mixed, replying(last.body))
    trials.bytewise = await again(
        "a reply sent byte by byte", text, ReplayTransport(text.exchanges, chunk_size=1)
    )
    trials.uncounted = await again(
        "a reply without counts", text, replying(_COUNT_FIELD.sub('"x"', last.body))
    )
    trials.cut = await again(
        "a reply that is cut short", text, replying(last.body[: min(len(last.body) // 4, 400)])
    )
    trials.unreachable = await again("a failed connection", text, httpx.MockTransport(_refuse_connection))
    for status in (401, 429, 500):
        refusal = Exchange(status=status, body='{"error": {"message": "A made-up fault."}}')
        trials.refused[status] = await again(f"HTTP {status}", text, ReplayTransport([refusal] * 10))
    return trials


def _refuse_connection(request: httpx.Request) -> httpx.Response:
    raise httpx.ConnectError("A made-up fault.", request=request)


async def _run(trial: Trial, model: Model, recorder: RecordingTransport, timeout: float) -> Trial:
    given, start, reply = deepcopy((trial.messages, trial.tools)), len(recorder.exchanges), Reply()
    try:
        async with asyncio.timeout(timeout):
            async for delta in model.stream(*given):
                trial.deltas.append(delta)
                if isinstance(delta, Delta):
                    reply.add(delta)
        trial.message = reply.message()
    except Exception as error:
        trial.error = error
    trial.exchanges = recorder.exchanges[start:]
    trial.changed_inputs = given != (trial.messages, trial.tools)
    return trial
