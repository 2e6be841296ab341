"""Finding the credentials in a request, to keep them out of errors and recordings."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

import httpx

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"auth|key|token|secret|passw|credential|cookie|signature|^sig$|^code$", re.IGNORECASE
)


def credentials_in(url: httpx.URL, headers: Mapping[str, str]) -> list[str]:
    named = [*headers.items(), *url.params.multi_items()]
    values = [value for name, value in named if _SECRET_NAME.search(name)]
    found = {url.password or url.username, *values, *(value.rpartition(" ")[2] for value in values)}
    found |= {quote(value, safe="") for value in found} | {value.replace("/", r"\/") for value in found}
    return sorted(filter(None, found), key=len, reverse=True)


def redact(text: str, credentials: Iterable[str]) -> str:
    for value in credentials:
        # Local servers take placeholders such as "x", which must not eat into ordinary words.
        pattern = re.escape(value) if len(value) >= 8 else rf"(?<![\w-]){re.escape(value)}(?![\w-])"
        text = re.sub(pattern, REDACTED, text)
    return text


def public_url(url: httpx.URL) -> str:
    """The URL without its user, password and query."""
    return f"{url.scheme}://{url.netloc.decode()}{url.path}"
