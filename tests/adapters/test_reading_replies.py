import json

import pytest
from wire_kit import (
    ADAPTERS,
    ASK,
    PARIS,
    THINK_THEN_CALL,
    adapter,
    chat,
    claude,
    claude_call,
    claude_text,
    collect,
    ended,
    fragment,
    gemini,
    item,
    ndjson,
    sent,
    sse,
    text_reply,
)

from perdure.adapters.anthropic import MAX_CONTINUATIONS
from perdure.errors import ModelOutputTruncatedError
from perdure.messages import ChatMessage, ToolCall, ToolDefinition, Usage

SSE_APIS = [api for api in ADAPTERS if api != "ollama"]


async def read(api, body, tools=()):
    return await collect(adapter(api, body), ASK, tools)


@pytest.mark.parametrize("api", ADAPTERS)
async def test_reasoning_text_and_calls_come_apart(api):
    reply = await read(api, THINK_THEN_CALL[api])
    message = reply.message()
    assert (message.reasoning, message.content, reply.finish_reason) == ("Hm.", "Looking.", "tool_calls")
    assert message.tool_calls == [ToolCall("call_1", "get_weather", {"city": "Paris"})]


@pytest.mark.parametrize("api", SSE_APIS)
async def test_keepalives_and_unknown_events_are_skipped(api):
    noise = (
        ":\n\ndata:\n\ndata: : keepalive\n\nid: 4\nretry: 10\n\nevent: ping\ndata: still here\n\n"
        'event: novel\ndata: {"type": "novel", "error": null}\n\ndata: null\n\n'
    )
    assert (await read(api, noise + text_reply(api).replace("\n\n", "\n\n" + noise))).text == "Sunny."


@pytest.mark.parametrize("api", SSE_APIS)
async def test_events_may_span_lines_or_lack_the_blank_line(api):
    body = text_reply(api)
    assert (await read(api, body.replace(", ", ",\r\ndata: "))).text == "Sunny."
    assert (await read(api, body.replace("\n\n", "\n").replace("data: ", "data:"))).text == "Sunny."


@pytest.mark.parametrize(
    ("api", "whole"),
    [
        ("openai_chat", {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}),
        (
            "anthropic",
            {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"},
        ),
        ("gemini", [gemini({"text": "H"}), gemini({"text": "i"}, finish="STOP")]),
        (
            "openai_responses",
            {"object": "response", "output": [{"type": "message", "content": [{"text": "Hi"}]}]},
        ),
        ("ollama", {"message": {"content": "Hi"}, "done": True}),
    ],
)
async def test_a_server_may_answer_with_one_document(api, whole):
    reply = await read(api, json.dumps(whole, indent=2))
    assert (reply.text, reply.finish_reason, reply.usage) == ("Hi", "stop", None)


A, B = ("add", {"a": 1}), ("add", {"a": 2})
FRAGMENTS = {
    "indexes from one": ([(1, "x", "add", '{"a":1}'), (2, "y", "add", '{"a":2}')], [A, B]),
    "interleaved": (
        [(0, "x", "add", '{"a"'), (1, "y", "add", '{"a"'), (0, "", "", ":1}"), (1, "", "", ":2}")],
        [A, B],
    ),
    "interleaved by id": (
        [(None, "x", "add"), (None, "y", "add"), (None, "x", "", '{"a":1}'), (None, "y", "", '{"a":2}')],
        [A, B],
    ),
    "a late name": ([(0, "x", None, '{"a"'), (0, None, "add", ":1}")], [A]),
    "a late id and name": ([(0, None, None, '{"a":1}'), (0, "x", "add")], [A]),
    "a name in pieces": ([(0, "x", "a"), (0, None, "dd"), (0, None, None, '{"a":1}')], [A]),
    "a repeated name": (
        [(0, "x", "add", '{"a":'), (0, "x", "add", "{}"), (0, "", "add", "}"), (0, "", "add")],
        [("add", {"a": {}})],
    ),
    "fragments, then the whole": (
        [(0, "x", "add", '{"a"'), (0, "", "", ":1}"), (0, "x", "add", '{"a":1}')],
        [A],
    ),
    "a repeated call": ([(0, "x", "add", '{"a":1}'), (0, "x", "add", '{"a":1}')], [A]),
    "twins with no index or id": ([(None, "", "add", '{"a":1}'), (None, "", "add", '{"a":2}')], [A, B]),
    "twins in pieces": (
        [(0, "", "add"), (0, "", "", '{"a":1}'), (0, "", "add"), (0, "", "", '{"a":2}')],
        [A, B],
    ),
    "two tools with no id": ([(0, "", "now", ""), (0, "", "add", '{"a":1}')], [("now", {}), A]),
    "arguments as an object": ([(0, "x", "add", {"a": 1})], [A]),
    "an empty fragment": ([(0, "x", "add", '{"a":1}'), (1, "", "", "")], [A]),
}


@pytest.mark.parametrize("case", FRAGMENTS)
async def test_chat_fragments_make_the_right_calls(case):
    pieces, expected = FRAGMENTS[case]
    tools = [ToolDefinition(name, "", {}) for name in ("add", "now")]
    reply = await read("openai_chat", sse(*(fragment(*piece) for piece in pieces), "[DONE]"), tools)
    assert [(call.name, call.arguments) for call in reply.message().tool_calls] == expected
    assert reply.finish_reason == "tool_calls"


CALL = {"type": "function_call", "call_id": "c", "name": "get_weather"}


@pytest.mark.parametrize("arguments", ["", '{"city": "Pa'])
@pytest.mark.parametrize("api", ["openai_chat", "anthropic", "openai_responses"])
async def test_a_call_cut_by_the_cap_never_runs(api, arguments):
    body = {
        "openai_chat": sse(fragment(0, "c", "get_weather", arguments), chat("length"), chat("stop")),
        "anthropic": claude(claude_call(arguments), stop="max_tokens"),
        "openai_responses": sse(
            item(0, **CALL, arguments=arguments, status="incomplete"),
            ended("incomplete", incomplete_details={"reason": "max_output_tokens"}),
        ),
    }[api]
    with pytest.raises(ModelOutputTruncatedError):
        (await read(api, body)).message()


@pytest.mark.parametrize(
    "events",
    [
        [item(0, "added", **CALL, arguments=""), item(0, **CALL, arguments=PARIS), ended(output=[])],
        [
            item(0, "added", **CALL),
            {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": 'ris"}'},
            item(0, **CALL, arguments=PARIS),
            ended(output=[{**CALL, "arguments": PARIS}]),
        ],
        [
            item(0, "added", **CALL),
            {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": PARIS},
            ended(),
        ],
        [ended(output=[{**CALL, "arguments": PARIS}]), "[DONE]"],
    ],
)
async def test_a_responses_call_is_read_from_whichever_events_came(events):
    calls = (await read("openai_responses", sse(*events))).message().tool_calls
    assert calls == [ToolCall("c", "get_weather", {"city": "Paris"})]


async def test_an_anthropic_call_may_have_no_arguments():
    assert (await read("anthropic", claude(claude_call(""), stop="tool_use"))).message().tool_calls[
        0
    ].arguments == {}


@pytest.mark.parametrize(
    ("api", "body", "finish"),
    [
        ("openai_chat", sse(chat(content="a"), "[DONE]"), "stop"),
        (
            "openai_chat",
            sse({"choices": []}, {"choices": [{"finish_reason": "content_filter"}]}),
            "content_filter",
        ),
        ("openai_chat", sse(chat(refusal="No."), chat("stop")), "content_filter"),
        ("openai_chat", sse(chat("novel", content="a")), "unknown"),
        ("anthropic", claude(claude_text("a"), stop="refusal"), "content_filter"),
        ("anthropic", claude(claude_text("a"), stop="model_context_window_exceeded"), "length"),
        ("anthropic", claude(claude_text("a"), stop="novel"), "unknown"),
        ("gemini", sse({"candidates": [{"finishReason": "RECITATION"}]}), "content_filter"),
        ("gemini", sse({"promptFeedback": {"blockReason": "SAFETY"}}), "content_filter"),
        ("gemini", sse(gemini({"functionCall": {"name": "f"}}, finish="MAX_TOKENS")), "length"),
        (
            "openai_responses",
            sse(ended("incomplete", incomplete_details={"reason": "content_filter"})),
            "content_filter",
        ),
        ("ollama", ndjson({"done": True, "done_reason": "length"}), "length"),
    ],
)
async def test_finish_reasons_are_translated(api, body, finish):
    assert (await read(api, body)).finish_reason == finish


@pytest.mark.parametrize("words", ["Searching. ", ""])
async def test_a_reply_that_anthropic_pauses_is_continued_as_one_message(words):
    search = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
    query = {"type": "input_json_delta", "partial_json": PARIS}
    paused = claude(claude_text(words), [search, query], stop="pause_turn")
    model = adapter("anthropic", paused, claude([found], claude_text("Sunny.")), text_reply("anthropic"))

    reply = await collect(model)
    assert (reply.text, reply.finish_reason, reply.usage) == (f"{words}Sunny.", "stop", Usage(14, 6))
    so_far = [*[{"type": "text", "text": words}] * bool(words), {**search, "input": {"city": "Paris"}}]
    assert sent(model)["messages"][1:] == [{"role": "assistant", "content": so_far}]

    await collect(model, [*ASK, reply.message(), ChatMessage("user", "Thanks.")])
    _, whole, _ = sent(model)["messages"]
    assert whole["content"] == [*so_far, found, {"type": "text", "text": "Sunny."}]


async def test_a_reply_that_anthropic_keeps_pausing_comes_to_an_end():
    model = adapter("anthropic", *[claude(claude_text("a"), stop="pause_turn")] * 50)
    reply = await collect(model)
    assert (reply.text, reply.finish_reason) == ("a" * (MAX_CONTINUATIONS + 1), "unknown")


async def test_a_paused_reply_that_calls_a_tool_is_left_to_the_loop():
    assert (await read("anthropic", claude(claude_call(), stop="pause_turn"))).finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("deltas", "reasoning", "text"),
    [
        ([{"reasoning": "Hm", "reasoning_content": "Hm"}, {"content": "Hi"}], "Hm", "Hi"),
        (
            [
                {
                    "content": [
                        {"type": "thinking", "thinking": [{"text": "Hm"}]},
                        {"type": "text", "text": "Hi"},
                    ]
                }
            ],
            "Hm",
            "Hi",
        ),
        ([{"content": letter} for letter in "\n<think>a < b</think>\n\nHi"], "a < b", "Hi"),
        ([{"content": "<think>Hm</thi"}], "Hm</thi", ""),
        ([{"content": "Use <think>x</think>"}], "", "Use <think>x</think>"),
        ([{"content": " <"}, {"content": "th"}], "", " <th"),
    ],
)
async def test_chat_reasoning_is_found_in_each_of_its_places(deltas, reasoning, text):
    message = (await read("openai_chat", sse(*(chat(**delta) for delta in deltas), chat("stop")))).message()
    assert (message.reasoning, message.content) == (reasoning, text)


@pytest.mark.parametrize(
    ("api", "events", "usage"),
    [
        (
            "openai_chat",
            [{"usage": {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}}],
            (35, 74, 0, 62),
        ),
        ("openai_chat", [{"x_groq": {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}}], (5, 2)),
        (
            "openai_chat",
            [
                {"usage": {"prompt_tokens": 9, "prompt_cache_hit_tokens": 4}},
                {"usage": {"prompt_tokens": None, "completion_tokens": 2}},
            ],
            (9, 2, 4),
        ),
        (
            "gemini",
            [
                {
                    "usageMetadata": {
                        "promptTokenCount": 15,
                        "thoughtsTokenCount": 4,
                        "cachedContentTokenCount": 6,
                    }
                },
                {"usageMetadata": {"promptTokenCount": 13, "candidatesTokenCount": 2}},
            ],
            (13, 6, 6, 4),
        ),
        (
            "openai_responses",
            [
                ended(
                    usage={
                        "input_tokens": 9,
                        "output_tokens": 5,
                        "input_tokens_details": {"cached_tokens": 4},
                        "output_tokens_details": {"reasoning_tokens": 3},
                    }
                )
            ],
            (9, 5, 4, 3),
        ),
        (
            "anthropic",
            [
                {
                    "type": "message_delta",
                    "usage": {
                        "input_tokens": 1,
                        "cache_read_input_tokens": 8,
                        "output_tokens": 5,
                        "output_tokens_details": {"thinking_tokens": 3},
                    },
                }
            ],
            (9, 5, 8, 3),
        ),
    ],
)
async def test_the_last_value_of_each_count_wins(api, events, usage):
    last = {"gemini": gemini(finish="STOP"), "anthropic": {"type": "message_stop"}}.get(api, chat("stop"))
    assert (await read(api, sse(*events, last))).usage == Usage(*usage)
