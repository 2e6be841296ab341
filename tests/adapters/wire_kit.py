"""Invented replies in each API's form, and ways to run an adapter on them."""

import json
from pathlib import Path

import httpx

from perdure.adapters import AnthropicModel, GeminiModel, OllamaModel, OpenAIChatModel, OpenAIResponsesModel
from perdure.messages import ChatMessage, ToolDefinition
from perdure.model import Reply
from perdure.testing import Exchange, ReplayTransport

HERE = Path(__file__).parent
KEY = "sk-very-secret-0123456789"
ADAPTERS = {
    "openai_chat": OpenAIChatModel,
    "openai_responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
    "gemini": GeminiModel,
    "ollama": OllamaModel,
}
ASK = [ChatMessage("system", "Be brief."), ChatMessage("user", "Weather in Paris?")]
WEATHER = ToolDefinition(
    "get_weather", "Weather.", {"type": "object", "properties": {"city": {"type": "string"}}}
)
BLOB = "c2lnbmVkK2J5L3Byb3ZpZGVy"
PARIS = '{"city":"Paris"}'


def sse(*events):
    return "".join(
        f"data: {e if isinstance(e, str) else json.dumps(e, ensure_ascii=False)}\n\n" for e in events
    )


def ndjson(*events):
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


def chat(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def fragment(index=None, id=None, name=None, arguments=None, **more):
    return chat(
        tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}]
    )


def claude(*blocks, stop="end_turn"):
    """Each block is a list: how it starts, then its deltas."""
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 1}}}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = {"input_tokens": None, "output_tokens": 3}
    return sse(
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    )


def claude_text(text):
    return [{"type": "text", "text": ""}, {"type": "text_delta", "text": text}]


def claude_thinking(text, signature=BLOB):
    start = {"type": "thinking", "thinking": "", "signature": ""}
    return [
        start,
        {"type": "thinking_delta", "thinking": text},
        {"type": "signature_delta", "signature": signature},
    ]


def claude_call(arguments=PARIS):
    start = {"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {}}
    return [start, {"type": "input_json_delta", "partial_json": arguments}]


def gemini(*parts, finish=None, **more):
    return {
        "candidates": [{"content": {"role": "model", "parts": list(parts)}, "finishReason": finish}],
        **more,
    }


def item(index, stage="done", **body):
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": body}


def ended(kind="completed", **response):
    return {"type": f"response.{kind}", "response": {"output": None, **response}}


def text_reply(api, text="Sunny."):
    return {
        "openai_chat": sse(
            chat(content=text),
            chat("stop"),
            {"usage": {"prompt_tokens": 7, "completion_tokens": 3}},
            "[DONE]",
        ),
        "openai_responses": sse(
            {"type": "response.output_text.delta", "output_index": 0, "delta": text},
            item(0, type="message", id="msg_2", content=[{"type": "output_text", "text": text}]),
            ended(usage={"input_tokens": 7, "output_tokens": 3}),
        ),
        "anthropic": claude(claude_text(text)),
        "gemini": sse(
            gemini({"text": text}),
            gemini(finish="STOP", usageMetadata={"promptTokenCount": 7, "candidatesTokenCount": 3}),
        ),
        "ollama": ndjson(
            {"message": {"content": text}}, {"done": True, "prompt_eval_count": 7, "eval_count": 3}
        ),
    }[api]


THINK_THEN_CALL = {
    "openai_chat": sse(
        chat(reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "Hm."}]),
        chat(reasoning_details=[{"type": "reasoning.text", "index": 0, "signature": BLOB}]),
        chat(content="Looking."),
        fragment(0, "call_1", "get_weather", PARIS),
        chat("tool_calls"),
        "[DONE]",
    ),
    "openai_responses": sse(
        item(0, "added", type="reasoning", id="rs_1", summary=[], encrypted_content=BLOB[:4]),
        {"type": "response.reasoning_summary_text.delta", "output_index": 0, "delta": "Hm."},
        item(
            0,
            type="reasoning",
            id="rs_1",
            summary=[{"type": "summary_text", "text": "Hm."}],
            content=[{"type": "reasoning_text", "text": "In the clear."}],
            encrypted_content=BLOB,
        ),
        item(
            1,
            type="message",
            id="msg_1",
            phase="commentary",
            content=[{"type": "output_text", "text": "Looking."}],
        ),
        item(2, type="function_call", id="fc_1", call_id="call_1", name="get_weather", arguments=PARIS),
        ended(),
    ),
    "anthropic": claude(claude_thinking("Hm."), claude_text("Looking."), claude_call(), stop="tool_use"),
    "gemini": sse(
        gemini({"text": "Hm.", "thought": True}),
        gemini({"text": "Looking."}),
        gemini(
            {
                "functionCall": {"id": "call_1", "name": "get_weather", "args": {"city": "Paris"}},
                "thoughtSignature": BLOB,
            },
            finish="STOP",
        ),
    ),
    "ollama": ndjson(
        {"message": {"thinking": "Hm."}},
        {"message": {"content": "Looking."}},
        {
            "message": {
                "tool_calls": [
                    {"id": "call_1", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
                ]
            },
            "done": True,
        },
    ),
}


def adapter(api, *replies, model="m", **settings):
    """An adapter whose server gives these replies: bodies, or whole exchanges."""
    exchanges = [Exchange(body=reply) if isinstance(reply, str) else reply for reply in replies]
    return ADAPTERS[api](model, **{"api_key": KEY, "transport": ReplayTransport(exchanges), **settings})


def streaming(api, chunks, status=200, headers=None):
    """An adapter whose server sends these chunks of bytes, and raises the exceptions among them."""

    async def body():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    return adapter(
        api, transport=httpx.MockTransport(lambda _: httpx.Response(status, headers=headers, content=body()))
    )


async def collect(model, messages=ASK, tools=()):
    reply = Reply()
    async for delta in model.stream(messages, tools):
        assert any(vars(delta).values())
        assert not (delta.finish_reason and reply.finish_reason)
        reply.add(delta)
    return reply


def sent(model, number=-1):
    return json.loads(model.transport.requests[number].content)


async def request(api, messages=ASK, tools=(), **settings):
    model = adapter(api, text_reply(api), **settings)
    await collect(model, messages, tools)
    return sent(model)


async def tool_round(api, reply=None, **settings):
    """A conversation up to the results of the calls in the reply."""
    said = (await collect(adapter(api, reply or THINK_THEN_CALL[api], **settings), ASK, [WEATHER])).message()
    return [
        *ASK,
        said,
        *(ChatMessage("tool", "21 C", tool_call_id=c.id, name=c.name) for c in said.tool_calls),
    ]
