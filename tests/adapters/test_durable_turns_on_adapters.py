import json

import pytest
from wire_kit import ADAPTERS, BLOB, HERE, THINK_THEN_CALL, adapter, sent, text_reply

from perdure import Agent, Memory
from perdure.testing import ReplayTransport


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"Sunny and 21 degrees in {city}"


def agent_on(model):
    return Agent("weather", model=model, tools=[get_weather], retry=None)


@pytest.mark.parametrize("api", ["openai_chat", "openai_responses", "anthropic", "ollama"])
async def test_a_durable_turn_with_a_tool_call_runs_on_what_a_real_server_sent(api, perdure_local):
    model = adapter(api, transport=ReplayTransport(HERE / f"recordings/{api}_turn.json"))
    async with perdure_local(agent_on(model)) as client:
        result = await client.session("weather").run("What is the weather in Paris?")
    assert "Sunny and 21 degrees in Paris" in json.dumps(sent(model, 1))
    assert (result.status, "21" in result.output, result.usage.output_tokens > 0) == ("completed", True, True)


@pytest.mark.parametrize("api", ADAPTERS)
async def test_reasoning_goes_back_unchanged_after_a_new_worker_a_save_and_a_load(api, perdure_local):
    def conversation(model, number):
        body = sent(model, number)
        return json.dumps((body.get("input") or body.get("contents") or body["messages"])[:-1])

    settings = {"cache": None} if api == "anthropic" else {}
    first = adapter(api, THINK_THEN_CALL[api], text_reply(api), **settings)
    async with perdure_local(agent_on(first)) as client:
        session = client.session("weather", id="kept")
        await session.run("Weather in Paris?")
        saved = (await session.memory()).dump_json()

    second = adapter(api, text_reply(api), text_reply(api), **settings)
    async with perdure_local(agent_on(second)) as client:
        await client.session("weather", id="kept").run("And now?")
        await client.session("weather", memory=Memory.load_json(saved)).run("And now?")

    round_with_reasoning = conversation(first, 1).removesuffix("]")
    assert ("Hm." if api == "ollama" else BLOB) in round_with_reasoning
    assert conversation(second, 0).startswith(round_with_reasoning)
    assert conversation(second, 1) == conversation(second, 0)
