import json
import random

import pytest
from wire_kit import ADAPTERS, HERE, THINK_THEN_CALL, collect, streaming, text_reply

from perdure import errors

CASES = {path.stem: json.loads(path.read_text()) for path in sorted((HERE / "wire").glob("*.json"))}
ERRORS = {
    errors.ModelServerError: "server",
    errors.ModelRateLimitError: "rate_limit",
    errors.ModelConnectionError: "connection",
}


async def outcome(api, chunks, status=200, headers=None):
    try:
        reply = await collect(streaming(api, chunks, status, headers))
    except errors.ModelError as error:
        return {"error": ERRORS[type(error)], "retryable": error.retryable}
    message = reply.message()
    assert len({call.id for call in message.tool_calls}) == len(message.tool_calls)
    return {
        "text": message.content,
        **({"reasoning": message.reasoning} if message.reasoning else {}),
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        "usage": reply.usage and {"input": reply.usage.input_tokens, "output": reply.usage.output_tokens},
        "finish": reply.finish_reason,
    }


def split(body, cuts):
    return [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


@pytest.mark.parametrize("name", CASES)
async def test_a_reply_that_broke_another_library_is_read_however_it_is_split(name):
    case, chance = CASES[name], random.Random(name)
    body = "".join(case["body"]).encode()
    places = range(1, len(body))
    splits = [[body], [piece.encode() for piece in case["body"]], split(body, places)]
    splits += [split(body, sorted(chance.sample(places, chance.randint(1, 40)))) for _ in range(25)]
    for chunks in splits:
        assert await outcome(case["api"], chunks, case["status"], case["headers"]) == case["expect"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("api", ADAPTERS)
async def test_every_api_takes_every_line_end_and_keeps_unicode_separators(api, line_end):
    text = "a\u2028b\u2029c\x85d 東京 🌧"
    body = ("\ufeff" + text_reply(api, text).replace("\n", line_end)).encode()
    for chunks in ([body], [body.rstrip()], split(body, range(1, len(body)))):
        expected = {"text": text, "tool_calls": [], "usage": {"input": 7, "output": 3}, "finish": "stop"}
        assert await outcome(api, chunks) == expected


@pytest.mark.parametrize("api", ADAPTERS)
async def test_a_damaged_reply_has_one_outcome_however_it_is_split_and_raises_only_model_errors(api):
    chance = random.Random(api)

    async def result(chunks):
        try:
            message = (await collect(streaming(api, chunks))).message()
        except errors.ModelError as error:
            return type(error)
        return message.content, message.reasoning, [(c.name, c.arguments) for c in message.tool_calls]

    for _ in range(150):
        body = bytearray(THINK_THEN_CALL[api].encode())
        at = chance.randrange(len(body))
        body[at : at + chance.choice([0, 1, 30])] = chance.choice([b"", b"\r\n", b"\xff", b"}", b"7", b'"'])
        cuts = sorted(chance.sample(range(1, len(body)), 20))
        assert await result([bytes(body)]) == await result(split(bytes(body), cuts))
