import itertools
import json
import time
import traceback
from email.utils import formatdate

import httpx
import pytest
from wire_kit import ADAPTERS, KEY, adapter, chat, collect, ended, gemini, ndjson, sse, streaming, text_reply

from perdure import errors
from perdure.adapters import OpenAIChatModel, from_name
from perdure.model import UnreadableReplyError
from perdure.testing import Exchange

every_api = pytest.mark.parametrize("api", ADAPTERS)


async def failure(model):
    with pytest.raises(errors.ModelError) as caught:
        await collect(model)
    return caught.value


def first_line(api):
    return text_reply(api).partition("\n")[0] + "\n\n"


def google(code, status, *details, message="Words."):
    return {"error": {"code": code, "status": status, "message": message, "details": list(details)}}


def quota(name):
    return {"violations": [{"quotaId": f"GenerateRequests{name}PerProject"}]}


REPORTS = [
    (401, {"error": {"message": "Words.", "code": "invalid_api_key"}}, errors.ModelAuthError, False),
    (400, google(400, "INVALID_ARGUMENT", {"reason": "API_KEY_INVALID"}), errors.ModelAuthError, False),
    (404, {"error": {"type": "not_found_error", "message": "Words."}}, errors.ModelBadRequestError, False),
    (
        400,
        {"error": {"type": "invalid_request_error", "message": "Words. Your credit balance is too low"}},
        errors.ModelRateLimitError,
        False,
    ),
    (402, {"error": {"code": 402, "message": "Words."}}, errors.ModelRateLimitError, False),
    (429, [google(429, "RESOURCE_EXHAUSTED", quota("PerDay"))], errors.ModelRateLimitError, False),
    (
        429,
        google(429, "RESOURCE_EXHAUSTED", quota("PerMinute"), message="Words. Quota exceeded"),
        errors.ModelRateLimitError,
        True,
    ),
    (
        429,
        {"type": "error", "code": "rate_limit_exceeded", "message": "Words."},
        errors.ModelRateLimitError,
        True,
    ),
    (500, {"error": "Words."}, errors.ModelServerError, True),
    (409, {"error": {"code": "409", "message": "Words."}}, errors.ModelServerError, True),
    (408, {"error": {"code": 408, "message": "Words."}}, errors.ModelTimeoutError, True),
    (
        502,
        {"error": {"code": 502, "message": "Upstream", "metadata": {"raw": "Words."}}},
        errors.ModelServerError,
        True,
    ),
    (
        422,
        {"object": "error", "type": "invalid_request_error", "message": {"detail": ["Words."]}},
        errors.ModelBadRequestError,
        False,
    ),
    (
        500,
        {"error": {"code": 500, "type": "exceed_context_size_error", "message": "Words."}},
        errors.ModelContextLengthError,
        False,
    ),
    (
        400,
        {"error": {"code": "tool_use_failed", "message": "Bad.", "failed_generation": "Words."}},
        UnreadableReplyError,
        False,
    ),
]


@pytest.mark.parametrize(("status", "report", "kind", "retryable"), REPORTS)
async def test_a_report_means_the_same_with_a_status_and_inside_any_stream(status, report, kind, retryable):
    for api in ADAPTERS:
        framed = ndjson(report) if api == "ollama" else sse(report)
        replies = [Exchange(status=status, body=json.dumps(report)), json.dumps(report)]
        for reply in [*replies, first_line(api) + framed, first_line(api) + json.dumps(report, indent=2)]:
            error = await failure(adapter(api, reply))
            assert (type(error), error.retryable) == (kind, retryable)
            assert "Words." in str(error)


@pytest.mark.parametrize(
    "words",
    [
        "Your input exceeds the context window of this model",
        "This model's maximum context length is 8192 tokens",
        "prompt is too long: 210000 tokens",
        "The input token count (1200000) exceeds the maximum number of tokens",
        "Please reduce the length of the messages",
        "the request exceeds the available context size",
        "the input length exceeds the context length",
    ],
)
async def test_an_overflow_is_told_by_its_wording(words):
    error = await failure(adapter("openai_chat", Exchange(status=400, body=json.dumps({"error": words}))))
    assert (type(error), error.status) == (errors.ModelContextLengthError, 400)


@pytest.mark.parametrize(
    ("headers", "report", "wait"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, {}, 1.5),
        ({"retry-after": "0.25"}, {}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, {}, 0),
        ({"retry-after": "nan", "retry-after-ms": "-1"}, {}, None),
        ({}, google(429, "RESOURCE_EXHAUSTED", {"retryDelay": "12.5s"}), 12.5),
        ({}, {"error": {"message": "Please try again in 1m2.5s."}}, 62.5),
        ({}, {"error": {"message": "Please try again in 250ms."}}, 0.25),
    ],
)
async def test_the_wait_that_a_provider_asks_for_is_passed_on(headers, report, wait):
    error = await failure(adapter("gemini", Exchange(status=429, headers=headers, body=json.dumps(report))))
    assert error.retry_after == wait


async def test_a_wait_may_be_a_date_and_a_header_may_overrule_the_status():
    headers = {"retry-after": formatdate(time.time() + 3600, usegmt=True), "x-should-retry": "false"}
    error = await failure(adapter("anthropic", Exchange(status=503, headers=headers)))
    assert 3400 < error.retry_after <= 3600
    assert not error.retryable


@every_api
async def test_an_error_never_holds_the_key(api):
    echo = Exchange(
        status=401, body=json.dumps({"error": f"Wrong key {KEY}, or password-in-url, or query-secret"})
    )
    model = adapter(api, echo, base_url="https://me:password-in-url@host.test/v1?key=query-secret")
    shown = "".join(traceback.format_exception(await failure(model))) + repr(model)
    assert "Wrong key [redacted], or [redacted], or [redacted]" in shown
    assert not any(secret in shown for secret in (KEY, "password-in-url", "query-secret"))


@every_api
async def test_a_web_page_points_at_the_base_url_unless_it_is_a_gateway_fault(api):
    page = "<!doctype html>\n<html><title>Sign in</title>\n<script>\n{ a }\n</script></html>"
    error = await failure(adapter(api, page))
    assert type(error) is errors.ModelBadRequestError
    assert "base_url" in str(error) and "Sign in" in str(error)
    assert type(await failure(adapter(api, Exchange(status=502, body=page)))) is errors.ModelServerError
    moved = Exchange(status=301, headers={"location": "https://new.test/v1"})
    assert "https://new.test/v1" in str(await failure(adapter(api, moved)))


@every_api
async def test_a_reply_cut_anywhere_before_its_end_is_a_connection_error(api):
    body = text_reply(api).encode()
    complete = body.index(b'"stop"') if api == "openai_chat" else len(body.rstrip())
    for end in range(complete):
        assert type(await failure(streaming(api, [body[:end]]))) is errors.ModelConnectionError


@every_api
async def test_a_severed_connection_matters_only_before_the_end(api):
    severed = httpx.RemoteProtocolError("peer closed")
    assert (
        type(await failure(streaming(api, [first_line(api).encode(), severed])))
        is errors.ModelConnectionError
    )
    assert (await collect(streaming(api, [text_reply(api).encode(), severed]))).text == "Sunny."
    assert type(await failure(streaming(api, [httpx.ReadTimeout("")]))) is errors.ModelTimeoutError


@every_api
@pytest.mark.parametrize("damage", ['{"text": "lost', "not json", '{"a":' * 5000])
async def test_a_garbled_event_is_never_skipped(api, damage):
    line = f"{damage}\n" if api == "ollama" else sse(damage)
    error = await failure(adapter(api, first_line(api) + line + text_reply(api)))
    assert type(error) is errors.ModelServerError
    assert "garbled" in str(error)


@pytest.mark.parametrize("status", [200, 500])
async def test_an_endless_line_ends_in_an_error(status):
    error = await failure(streaming("openai_chat", itertools.repeat(b"x" * 65536), status))
    assert type(error) is (errors.ModelOutputError if status == 200 else errors.ModelServerError)
    assert len(str(error)) < 3000


@pytest.mark.parametrize(
    ("api", "body", "kind"),
    [
        (
            "openai_chat",
            sse(chat("stop", content="a"), {"error": {"code": "server_error"}}),
            errors.ModelServerError,
        ),
        ("openai_chat", sse(chat("error"), "[DONE]"), errors.ModelServerError),
        ("openai_chat", sse({"choices": [{"error": {"code": 429}}]}), errors.ModelRateLimitError),
        ("openai_chat", sse({"choices": "wrong"}), errors.ModelServerError),
        ("openai_chat", 'error: {"code": 400, "message": "No."}\n\n', errors.ModelBadRequestError),
        ("anthropic", "event: error\ndata: Overloaded\n\n", errors.ModelServerError),
        (
            "openai_responses",
            sse(ended("failed", error={"code": "rate_limit_exceeded"})),
            errors.ModelRateLimitError,
        ),
        ("openai_responses", sse({"type": "response.created"}, "[DONE]"), errors.ModelConnectionError),
        ("gemini", sse(gemini(finish="MALFORMED_FUNCTION_CALL")), UnreadableReplyError),
        ("gemini", sse(gemini(finish="MISSING_THOUGHT_SIGNATURE")), errors.ModelBadRequestError),
    ],
)
async def test_each_api_has_its_own_ways_to_fail_in_a_stream(api, body, kind):
    assert type(await failure(adapter(api, body))) is kind


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini", "groq"])
async def test_a_missing_key_is_named_at_the_first_call(provider, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE", "GROQ", "GOOGLE_GEMINI"):
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
        monkeypatch.delenv(f"{name}_BASE_URL", raising=False)
    model = from_name(f"{provider}:m", transport=httpx.MockTransport(lambda _: httpx.Response(500)))
    error = await failure(model)
    assert type(error) is errors.ModelAuthError
    assert f"{provider.upper()}_API_KEY" in str(error)
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY + "\n")
    assert (await failure(model)).status == 500


@pytest.mark.parametrize(
    "build",
    [
        lambda: from_name("gpt-5"),
        lambda: from_name("openai:"),
        lambda: OpenAIChatModel("m", base_url="localhost:8000"),
        lambda: OpenAIChatModel("m", max_tokens=0),
        lambda: OpenAIChatModel("m", server="novel"),
        lambda: from_name("anthropic:m", thinking_budget=2000, max_tokens=2000),
        lambda: from_name("gemini:m", thinking_budget=0, thinking_level="low"),
    ],
)
def test_wrong_settings_fail_when_the_adapter_is_built(build):
    with pytest.raises(errors.ConfigurationError):
        build()
