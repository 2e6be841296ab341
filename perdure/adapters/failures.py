"""From what a provider says went wrong to a `ModelError`."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx

from perdure.adapters.framing import Json, parse
from perdure.errors import (
    ModelAuthError,
    ModelBadRequestError,
    ModelConnectionError,
    ModelContextLengthError,
    ModelError,
    ModelRateLimitError,
    ModelServerError,
    ModelTimeoutError,
)
from perdure.model import UnreadableReplyError

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|exceeds? the (model's )?(available )?context"
    r"|maximum (context|prompt) length|prompt (is )?too long|input token count.{0,40}exceeds the maximum"
    r"|reduce the length of the messages|exceeds? context limit|input is too long"
    r"|longer than the (maximum model|context) length",
    re.IGNORECASE,
)
# Never the word "quota": limits that lift within a minute use it too.
_NO_CREDIT = {"insufficient_quota", "billing_error", "billing_hard_limit_reached", "billing_not_active"}
_WAIT = re.compile(r"(?:try again|retry) (?:in|after) ((?:[\d.]{1,20} ?(?:ms|h|m|s)){1,3})", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

# Inside a stream there is no HTTP status, so a code stands for the one that it usually comes with.
_CODES = {
    401: "authentication_error invalid_api_key api_key_invalid unauthenticated",
    403: "permission_error permission_denied",
    429: "rate_limit_error rate_limit_exceeded resource_exhausted too_many_requests rate_limited",
    504: "timeout timeout_error deadline_exceeded",
    500: "overloaded_error api_error server_error internal_error internal unavailable server_is_overloaded",
    400: "invalid_request_error invalid_argument failed_precondition invalid_prompt request_too_large "
    "content_filter content_policy_violation badrequesterror invalid_encrypted_content invalid_image",
    404: "not_found not_found_error model_not_found",
}
_STATUS_OF_CODE = {code: status for status, codes in _CODES.items() for code in codes.split()}


def reports_error(event: Json) -> bool:
    return bool(event.get("error")) or "error" in (event.get("type"), event.get("object"))


def from_response(response: httpx.Response, body: bytes) -> ModelError:
    """The error for a status that is not a success. The content type is no guide to the body."""
    if response.is_redirect:
        place = response.headers.get("location", "").partition("?")[0]
        return ModelBadRequestError(f"It redirects to {place}. Check base_url.", status=response.status_code)
    value = parse(body.strip().removeprefix(b"data:"))
    report = value if isinstance(value, dict | list) else readable(body) or response.reason_phrase
    return from_report(report, response.status_code, response.headers)


def from_report(
    report: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ModelError:
    """The error for a provider's report, which came with an HTTP `status` or else inside a stream."""
    headers, error = headers or {}, _innermost(report)
    details = [detail for detail in _as_list(error.get("details")) if isinstance(detail, dict)]
    names = [*(d.get("reason") for d in details), *(error.get(k) for k in ("code", "status", "type"))]
    codes = [str(name).lower() for name in names if name]
    words = _words(error, codes)
    numbers = (
        int(code) for code in [*codes, str(error.get("status_code"))] if re.fullmatch(r"[45]\d\d", code)
    )
    status = status or next(numbers, None)
    meaning = status or next((_STATUS_OF_CODE[code] for code in codes if code in _STATUS_OF_CODE), 500)

    if "tool_use_failed" in codes or "error parsing tool call" in words:
        return UnreadableReplyError(f"{words} {error.get('failed_generation') or ''}".strip(), status=status)
    if _OVERFLOW.search(words):
        return ModelContextLengthError(words, status=status)
    if meaning == 402 or _NO_CREDIT.intersection(codes) or "credit balance" in words or _per_day(details):
        return ModelRateLimitError(words, retryable=False, status=status)
    return _kind(401 if "api_key_invalid" in codes else meaning)(
        words,
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
        retry_after=_wait_in_headers(headers, otherwise=_wait_in_report(details, words)),
        status=status,
    )


def from_transport(error: Exception) -> ModelError:
    words = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        return ModelTimeoutError(f"The request timed out ({words}).")
    if isinstance(error, httpx.LocalProtocolError | httpx.UnsupportedProtocol):
        return ModelBadRequestError(f"The request could not be sent ({words}).")
    if isinstance(error, httpx.HTTPError | httpx.StreamError | OSError):
        return ModelConnectionError(f"The connection failed ({words}).")
    return ModelError(f"The call failed ({words}).")


def from_early_end(stray: bytes, *, had_events: bool) -> ModelError:
    """The error for a successful response that ended without the API's own last signal."""
    words = readable(stray)
    if _OVERFLOW.search(words) and not words.startswith("{"):
        return ModelContextLengthError(words)
    if not had_events and stray.lstrip().startswith(b"<"):
        return ModelBadRequestError(f"It sent a web page and not a model's reply. Check base_url. {words}")
    return ModelConnectionError("The reply ended before it was complete." + (words and f" It ends: {words}"))


def readable(body: bytes) -> str:
    """The words of a body that may be a web page."""
    text = body[:65536].decode(errors="replace").strip()
    return " ".join((re.sub(r"<[^<>]*>", " ", text) if text.startswith("<") else text).split())


def _kind(status: int) -> type[ModelError]:
    if status in (401, 403):
        return ModelAuthError
    if status in (408, 504):
        return ModelTimeoutError
    if status == 429:
        return ModelRateLimitError
    return ModelServerError if status >= 500 or status == 409 else ModelBadRequestError


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _innermost(report: Any) -> Json:
    if isinstance(report, list) and report:
        return _innermost(report[0])
    if not isinstance(report, dict):
        return {"message": report}
    inner = report.get("error")
    if isinstance(inner, str):
        return {**report, "message": f"{inner} {report.get('message') or ''}".strip()}
    return _innermost(inner) if inner and isinstance(inner, dict | list) else report


def _words(error: Json, codes: list[str]) -> str:
    metadata = error.get("metadata")
    said = [
        error.get("message") or error.get("detail") or error,
        metadata.get("raw") if isinstance(metadata, dict) else None,  # OpenRouter's upstream.
    ]
    text = " ".join(part if isinstance(part, str) else json.dumps(part) for part in said if part)
    labels = ", ".join(dict.fromkeys(code for code in codes if not code.isdigit() and code != "error"))
    return f"{text} ({labels})" if labels else text


def _per_day(details: list[Json]) -> bool:
    violations = [v for detail in details for v in _as_list(detail.get("violations")) if isinstance(v, dict)]
    return any(re.search(r"per_?day|daily", str(v.get("quotaId")), re.IGNORECASE) for v in violations)


def _wait_in_headers(headers: Mapping[str, str], otherwise: float | None) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (wait := float(headers.get(name, ""))) < math.inf:
                return wait * unit
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return otherwise


def _wait_in_report(details: list[Json], words: str) -> float | None:
    said = _WAIT.search(words)
    wait = next((str(d["retryDelay"]) for d in details if "retryDelay" in d), said[1] if said else "")
    parts = re.findall(r"(\d{1,9}(?:\.\d+)?) ?(ms|h|m|s)", wait.lower())
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else None
