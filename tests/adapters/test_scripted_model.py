import pytest
from wire_kit import ASK, WEATHER, collect

from perdure.errors import ModelError, ModelServerError
from perdure.messages import ChatMessage, Delta, ToolCall
from perdure.model import ModelCall, current_model_call
from perdure.testing import ScriptedModel

A, B = ToolCall("a", "f", {"x": 1}), ToolCall("b", "g")


@pytest.mark.parametrize(
    ("item", "text", "calls", "finish"),
    [
        ("Hi", "Hi", [], "stop"),
        ("", "", [], "stop"),
        (A, "", [A], "tool_calls"),
        (ChatMessage("assistant", "Hi", [A, B]), "Hi", [A, B], "tool_calls"),
        (["H", Delta("i"), A, B], "Hi", [A, B], "tool_calls"),
        (Delta("Hi", finish_reason="length"), "Hi", [], "length"),
    ],
)
async def test_each_kind_of_item_is_one_reply(item, text, calls, finish):
    reply = await collect(ScriptedModel([item]))
    assert (reply.text, reply.message().tool_calls, reply.finish_reason) == (text, calls, finish)


async def test_a_reply_can_die_halfway_and_the_script_moves_on_until_it_runs_out():
    model = ScriptedModel([["Hal", ModelServerError("Gone")], "Whole"])
    stream = model.stream(ASK)
    assert (await anext(stream)).content == "Hal"
    with pytest.raises(ModelServerError):
        await anext(stream)
    assert (await collect(model)).text == "Whole"
    with pytest.raises(ModelError, match="ran out") as caught:
        await collect(model)
    assert not caught.value.retryable


async def test_the_session_says_where_in_the_script_a_call_is():
    current_model_call.set(ModelCall("session", 1))
    assert (await collect(ScriptedModel(["first", "second"]))).text == "second"


async def test_a_function_of_any_kind_can_be_the_script():
    async def counting(messages, tools):
        return f"{len(messages)} {len(tools)}"

    async def generating(messages):
        yield "2 "
        yield "1"

    for script in (counting, generating, lambda messages: iter(["2", " 1"])):
        assert (await collect(ScriptedModel(script), ASK, [WEATHER])).text == "2 1"


async def test_calls_are_recorded_as_they_were():
    model, messages = ScriptedModel(["Hi"]), list(ASK)
    await collect(model, messages, [WEATHER])
    messages.clear()
    assert (model.calls[0].messages, model.calls[0].tools) == (ASK, [WEATHER])
