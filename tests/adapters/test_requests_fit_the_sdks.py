"""Request bodies against the official SDKs' own types, with unknown fields forbidden."""

import json
from collections.abc import Iterator
from dataclasses import replace

import pytest
from pydantic import ConfigDict, TypeAdapter, ValidationError
from wire_kit import BLOB, WEATHER, request, tool_round

from perdure.messages import Attachment

FILES = [Attachment(b"png", "image/png"), Attachment(b"%PDF", "application/pdf", "a.pdf")]


async def body_of(api, **settings):
    system, user, reply, result = await tool_round(api, **settings)
    messages = [system, replace(user, attachments=FILES), reply, replace(result, attachments=FILES)]
    sampling = {} if api == "anthropic" else {"temperature": 1, "top_p": 1}  # Refused while Claude thinks.
    return await request(api, messages, [WEATHER], max_tokens=4096, **sampling, **settings)


def plain(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, list | Iterator) else value


def check(kind, body):
    adapter = TypeAdapter(list[kind], config=ConfigDict(extra="forbid"))
    assert plain(adapter.validate_python([body])) == [body]
    key = "input" if "input" in body else "messages"
    with pytest.raises(ValidationError):
        plain(adapter.validate_python([{**body, key: [{**body[key][1], "novel": 1}]}]))


async def test_chat_completions():
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    body = await body_of("openai_chat", reasoning_effort="low")
    assert body["messages"][2].pop("reasoning_details")  # OpenRouter's own, sent only where it came from.
    check(CompletionCreateParamsStreaming, body)


async def test_responses():
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    body = await body_of("openai_responses", reasoning_effort="low", reasoning_summary="auto")
    assert BLOB in json.dumps(body)
    check(ResponseCreateParamsStreaming, body)


@pytest.mark.parametrize(
    "settings", [{"thinking_budget": 1024, "cache": "1h"}, {"adaptive_thinking": True, "effort": "low"}]
)
async def test_anthropic(settings):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    body = await body_of("anthropic", **settings)
    assert BLOB in json.dumps(body)
    check(MessageCreateParamsStreaming, body)


@pytest.mark.filterwarnings("ignore:TypedDict class")
async def test_anthropic_with_bound_thinking():
    from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming

    check(MessageCreateParamsStreaming, await body_of("anthropic", model="claude-opus-5-6"))


async def test_gemini():
    from google.genai import types

    body = await body_of("gemini", thinking_level="low")
    assert BLOB in json.dumps(body)
    kinds = {
        "systemInstruction": types.Content,
        "contents": list[types.Content],
        "tools": list[types.Tool],
        "generationConfig": types.GenerationConfig,
    }
    assert body.keys() == kinds.keys()
    for name, kind in kinds.items():
        TypeAdapter(kind).validate_json(json.dumps(body[name]))


async def test_ollama():
    from ollama._types import ChatRequest, Message, Options

    body = await body_of("ollama", think=True, num_ctx=8192)
    ChatRequest.model_validate(body)
    messages = [
        Message.model_validate({**m, "images": [{"value": i} for i in m.get("images", ())]})
        for m in body["messages"]
    ]
    assert (messages[2].thinking, messages[2].tool_calls[0].function.arguments) == ("Hm.", {"city": "Paris"})
    # The server has two switches that its Python client lacks.
    assert body.keys() - ChatRequest.model_fields.keys() == {"truncate", "shift"}
    assert body["options"].keys() <= Options.model_fields.keys()
