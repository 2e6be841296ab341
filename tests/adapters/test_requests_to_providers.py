import json
import re
from dataclasses import replace

import pytest
from wire_kit import (
    ADAPTERS,
    ASK,
    BLOB,
    KEY,
    PARIS,
    WEATHER,
    adapter,
    chat,
    claude,
    claude_call,
    claude_text,
    claude_thinking,
    collect,
    ended,
    fragment,
    gemini,
    item,
    request,
    sent,
    sse,
    text_reply,
    tool_round,
)

from perdure.messages import Attachment, ChatMessage, ToolCall, ToolDefinition
from perdure.testing import Exchange

SIGNED = [api for api in ADAPTERS if api != "ollama"]
IMAGE = Attachment(b"png", "image/png")


def foreign_round(*ids, name="get_weather", attachments=()):
    results = [
        ChatMessage("tool", "", tool_call_id=id, name=name, attachments=list(attachments)) for id in ids
    ]
    return [*ASK, ChatMessage("assistant", "", [ToolCall(id, name) for id in ids], reasoning="Hm."), *results]


@pytest.mark.parametrize("api", SIGNED)
async def test_reasoning_goes_back_only_to_the_api_endpoint_and_model_that_made_it(api):
    messages = await tool_round(api)
    assert BLOB in json.dumps(await request(api, messages))
    others = [(api, {"model": "other"}), (api, {"base_url": "https://other.test"})]
    for other, settings in others + [(other, {}) for other in ADAPTERS if other != api]:
        body = json.dumps(await request(other, messages, **settings))
        assert BLOB not in body and "Hm." not in body and "Looking." in body


@pytest.mark.parametrize("api", ADAPTERS)
async def test_edits_to_a_reply_are_what_is_sent(api):
    *ask, reply, result = await tool_round(api)
    reply = replace(
        reply, content="Edited text", tool_calls=[ToolCall("new", "get_weather", {"city": "Oslo"})]
    )
    body = json.dumps(await request(api, [*ask, reply, replace(result, tool_call_id="new")]))
    assert "Edited text" in body and "Oslo" in body and "Looking." not in body


@pytest.mark.parametrize("api", SIGNED)
async def test_refused_reasoning_is_dropped_once_and_stays_dropped(api):
    words = "Invalid `signature` in `thinking` block; thought_signature; invalid_encrypted_content"
    refusal = Exchange(status=400, body=json.dumps({"error": {"message": words}}))
    messages, model = await tool_round(api), adapter(api, refusal, text_reply(api), text_reply(api))
    answer = (await collect(model, messages)).message()
    await collect(model, [*messages, answer, ChatMessage("user", "And now?")])
    assert [BLOB in json.dumps(sent(model, number)) for number in range(3)] == [True, False, False]


@pytest.mark.parametrize("api", ADAPTERS)
async def test_odd_histories_are_sent_without_their_empty_or_unfinished_parts(api):
    messages = [
        *ASK,
        ChatMessage("assistant", " ", reasoning="Only thought", interrupted=True),
        ChatMessage("system", "Second prompt"),
        ChatMessage("user", "Lone \ud83d and NUL \0"),
        ChatMessage("assistant", "Half an ans", interrupted=True),
    ]
    body = json.dumps(await request(api, messages), ensure_ascii=False)
    assert "Be brief.\\n\\nSecond prompt" in body and "Lone \ufffd" in body
    assert not re.search(r'"role": "(assistant|model)"', body)


async def test_anthropic_gets_its_blocks_in_place_and_all_results_in_one_message():
    hidden = {"type": "redacted_thinking", "data": "opaque"}
    blocks = [
        claude_thinking(""),
        claude_text("A"),
        [hidden],
        claude_text("\n"),
        claude_call(),
        claude_call(),
    ]
    messages = await tool_round("anthropic", claude(*blocks, stop="tool_use").replace("call_1", "first", 1))
    _, said, answered = (await request("anthropic", [*messages, ChatMessage("user", "Also")], cache=None))[
        "messages"
    ]
    thinking = {"type": "thinking", "thinking": "", "signature": BLOB}
    assert said["content"][:3] == [thinking, {"type": "text", "text": "A"}, hidden]
    assert [block.get("id") for block in said["content"][3:]] == ["first", "call_1"]
    assert [block.get("tool_use_id") for block in answered["content"]] == ["first", "call_1", None]


async def test_anthropic_caching_is_on_by_default_and_within_four_marks():
    messages = await tool_round("anthropic")
    body = await request("anthropic", messages * 4, [WEATHER])
    assert json.dumps(body).count("cache_control") == 3
    assert body["messages"][-1]["content"][-1]["cache_control"] == {"type": "ephemeral"}
    ids = [b["id"] for turn in body["messages"] for b in turn["content"] if b["type"] == "tool_use"]
    assert len(set(ids)) == 4
    assert "cache_control" not in json.dumps(await request("anthropic", messages, cache=None))


async def test_anthropic_still_gets_the_used_tools_when_none_is_offered():
    body = await request("anthropic", foreign_round("a"), extra_body={"tool_choice": {"type": "any"}})
    assert ([tool["name"] for tool in body["tools"]], body["tool_choice"]) == (
        ["get_weather"],
        {"type": "none"},
    )


async def test_anthropic_gets_no_union_at_the_top_of_a_schema():
    schema = {
        "anyOf": [{"properties": {"a": {}}}, {"$ref": "#/$defs/B"}],
        "$defs": {"B": {"properties": {"b": {}}}},
    }
    (tool,) = (await request("anthropic", ASK, [ToolDefinition("f", "", schema)]))["tools"]
    assert "anyOf" in schema and "anyOf" not in tool["input_schema"]
    assert set(tool["input_schema"]["properties"]) == {"a", "b"}


@pytest.mark.parametrize(("name", "binds"), [("claude-opus-5-5", True), ("claude-opus-4-6", False)])
async def test_the_newest_claude_models_are_told_to_drop_thinking_that_no_longer_fits(name, binds):
    model = adapter("anthropic", text_reply("anthropic"), model=name, adaptive_thinking=True)
    await collect(model, await tool_round("anthropic", model=name))
    assert ("block_binding" in sent(model)["thinking"]) == binds
    assert ("anthropic-beta" in model.transport.requests[0].headers) == binds


async def test_responses_gets_whole_reasoning_items_with_what_followed_them():
    body = await request("openai_responses", await tool_round("openai_responses"))
    _, reasoning, said, call, result = body["input"]
    summary = [{"type": "summary_text", "text": "Hm."}]
    assert reasoning == {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": BLOB}
    assert (said["id"], said["phase"], call["id"]) == ("msg_1", "commentary", "fc_1")
    assert call["call_id"] == result["call_id"] == "call_1"
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])


@pytest.mark.parametrize("reasoning", [{}, {"encrypted_content": BLOB, "status": "incomplete"}])
async def test_responses_gets_no_item_ids_where_the_reasoning_cannot_go_back(reasoning):
    call = item(1, type="function_call", id="fc_1", call_id="c", name="f", arguments="{}")
    messages = await tool_round(
        "openai_responses", sse(item(0, type="reasoning", id="rs_1", **reasoning), call, ended())
    )
    assert not any("id" in entry for entry in (await request("openai_responses", messages))["input"])


async def test_gemini_gets_each_signature_on_its_part_and_only_its_own_ids():
    parts = [
        {"text": "Plain"},
        {"text": "", "thoughtSignature": "b25l"},
        {"functionCall": {"id": "own", "name": "f", "args": {}}, "thoughtSignature": BLOB},
        {"functionCall": {"name": "g", "args": {"a": 1}}},
    ]
    messages = await tool_round("gemini", sse(*map(gemini, parts), gemini(finish="STOP")))
    messages[-1] = replace(messages[-1], content='{"$ref": "#/a"}', is_error=True)
    _, said, answered = (await request("gemini", messages))["contents"]
    assert said["parts"] == parts
    assert [part["functionResponse"] for part in answered["parts"]] == [
        {"id": "own", "name": "f", "response": {"output": "21 C"}},
        {"name": "g", "response": {"error": '{"$ref": "#/a"}'}},
    ]


async def test_gemini_gets_a_stand_in_signature_and_a_user_turn_before_foreign_calls():
    opening, said, _ = (await request("gemini", foreign_round("a", "b")[2:]))["contents"]
    assert opening["role"] == "user"
    assert [part.get("thoughtSignature") for part in said["parts"]] == [
        "skip_thought_signature_validator",
        None,
    ]


async def test_gemini_schemas_lose_refused_keywords_but_no_properties():
    properties = {
        "title": {"const": "x", "title": "T"},
        "format": {"format": "date", "default": {"title": 1}},
    }
    body = await request("gemini", ASK, [ToolDefinition("f", "", {"$schema": "s", "properties": properties})])
    assert body["tools"][0]["functionDeclarations"][0]["parametersJsonSchema"] == {
        "type": "object",
        "properties": {
            "title": {"enum": ["x"]},
            "format": {"default": {"title": 1}, "description": "Format: date."},
        },
    }


@pytest.mark.parametrize(
    ("base_url", "model", "cap"),
    [
        ("https://api.openai.com/v1", "gpt-4o", "max_completion_tokens"),
        ("https://me.openai.azure.com", "mine", "max_completion_tokens"),
        ("https://me.services.ai.azure.com", "Mistral-Large", "max_tokens"),
        ("https://gateway.test/v1", "gpt-5.6", "max_completion_tokens"),
        ("https://api.deepseek.com", "m", "max_tokens"),
        ("http://localhost:11434/v1", "gpt-oss", "max_tokens"),
    ],
)
async def test_the_cap_has_the_name_that_the_server_obeys(base_url, model, cap):
    body = await request("openai_chat", base_url=base_url, model=model, max_tokens=9)
    assert {name: value for name, value in body.items() if name.startswith("max_")} == {cap: 9}


async def test_reasoning_content_goes_back_to_deepseek_even_if_empty_and_never_to_groq():
    reply = sse(chat(reasoning_content="Hm."), fragment(0, "c", "f", PARIS), chat("tool_calls"))
    for server, own, foreign in [("deepseek", "Hm.", ""), ("groq", None, None)]:
        for messages, expected in [
            (await tool_round("openai_chat", reply, server=server), own),
            (foreign_round("a"), foreign),
        ]:
            said = (await request("openai_chat", messages, server=server))["messages"][2]
            assert said.get("reasoning_content") == expected


async def test_openrouter_gets_its_reasoning_details_merged():
    said = (await request("openai_chat", await tool_round("openai_chat")))["messages"][2]
    assert said["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "Hm.", "signature": BLOB}
    ]


@pytest.mark.parametrize("place", [0, 1])
async def test_a_signature_in_a_chat_delta_of_its_own_goes_back_on_the_call(place):
    extra = {"google": {"thought_signature": BLOB}}
    events = [fragment(None, "", "f", "{}"), chat("stop")]
    events.insert(place, fragment(extra_content=extra))
    body = await request("openai_chat", await tool_round("openai_chat", sse(*events)))
    assert [call["extra_content"] for call in body["messages"][2]["tool_calls"]] == [extra]


@pytest.mark.parametrize(("server", "form"), [("mistral", r"[A-Za-z0-9]{9}"), ("openai", r".{1,40}")])
async def test_foreign_ids_and_made_up_names_are_made_valid_the_same_way_each_time(server, form):
    messages = foreign_round("call_1", "x" * 50, name="multi tool.use")
    body = await request("openai_chat", messages, server=server)
    _, _, said, *results = body["messages"]
    assert [call["id"] for call in said["tool_calls"]] == [result["tool_call_id"] for result in results]
    assert all(re.fullmatch(form, call["id"]) for call in said["tool_calls"])
    assert said["tool_calls"][0]["function"] == {"name": "_multi_tool_use", "arguments": "{}"}
    assert body == await request("openai_chat", messages, server=server)
    assert ("stream_options" in body) == (server == "openai")


async def test_chat_images_wait_until_every_call_has_its_result():
    messages = (await request("openai_chat", foreign_round("a", "b", attachments=[IMAGE])))["messages"]
    assert [message["role"] for message in messages[3:]] == ["tool", "tool", "user", "user"]
    assert messages[-1]["content"][1]["image_url"] == {"url": "data:image/png;base64,cG5n"}


async def test_ollama_never_truncates_in_silence_and_says_when_it_cannot_read_a_pdf():
    asked = ChatMessage("user", "Read", attachments=[IMAGE, Attachment(b"%PDF", "application/pdf", "a.pdf")])
    body = await request("ollama", [asked], num_ctx=9, max_tokens=5, temperature=0)
    assert (body["truncate"], body["shift"]) == (False, False)
    assert body["options"] == {"num_ctx": 9, "num_predict": 5, "temperature": 0}
    assert body["messages"][0]["images"] == ["cG5n"] and "a.pdf" in body["messages"][0]["content"]


async def test_extra_body_merges_adds_tools_and_removes_fields():
    extra = {"stream_options": None, "seed": 1, "tools": [{"type": "web"}]}
    body = await request("openai_chat", ASK, [WEATHER], extra_body=extra)
    assert ("stream_options" in body, body["seed"], len(body["tools"])) == (False, 1, 2)
    body = await request("gemini", temperature=0, extra_body={"generationConfig": {"topK": 3}})
    assert body["generationConfig"] == {"temperature": 0, "topK": 3}


@pytest.mark.parametrize(
    ("api", "variable", "base", "url", "header"),
    [
        (
            "openai_chat",
            "OPENAI_BASE_URL",
            "http://h.test/v1/",
            "http://h.test/v1/chat/completions",
            "authorization",
        ),
        (
            "openai_chat",
            "OPENAI_BASE_URL",
            "https://a.openai.azure.com/openai/deployments/d?api-version=1",
            "https://a.openai.azure.com/openai/deployments/d/chat/completions?api-version=1",
            "api-key",
        ),
        (
            "openai_responses",
            "OPENAI_BASE_URL",
            "https://a.openai.azure.com",
            "https://a.openai.azure.com/openai/v1/responses",
            "api-key",
        ),
        ("anthropic", "ANTHROPIC_BASE_URL", "http://h.test", "http://h.test/v1/messages", "x-api-key"),
        ("anthropic", "ANTHROPIC_BASE_URL", "http://h.test/v1", "http://h.test/v1/messages", "x-api-key"),
        (
            "gemini",
            "GOOGLE_GEMINI_BASE_URL",
            "http://h.test",
            "http://h.test/v1beta/models/m:streamGenerateContent?alt=sse",
            "x-goog-api-key",
        ),
        ("ollama", "OLLAMA_HOST", "h.test", "http://h.test:11434/api/chat", "authorization"),
        ("ollama", "OLLAMA_HOST", "h.test/llm/", "http://h.test:11434/llm/api/chat", "authorization"),
        ("ollama", "OLLAMA_HOST", "h.test:8/v1", "http://h.test:8/api/chat", "authorization"),
    ],
)
async def test_the_usual_variable_gives_the_address(api, variable, base, url, header, monkeypatch):
    model = adapter(api, text_reply(api))
    monkeypatch.setenv(variable, base)
    await collect(model)
    (made,) = model.transport.requests
    assert (str(made.url), made.headers[header].removeprefix("Bearer ")) == (url, KEY)


async def test_the_key_for_openai_is_not_sent_to_another_company(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("GROQ_API_KEY", raising=False)
    model = adapter(
        "openai_chat", text_reply("openai_chat"), api_key=None, base_url="https://api.groq.com/openai/v1"
    )
    await collect(model)
    assert "authorization" not in model.transport.requests[0].headers
