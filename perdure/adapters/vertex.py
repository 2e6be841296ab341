"""Google Cloud credentials for Vertex AI. google-auth loads on first use, and runs in a thread."""

import asyncio
import functools
import threading
from typing import Any

from perdure.errors import ModelAuthError, ModelConnectionError

_lock = threading.Lock()


def host(location: str) -> str:
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"


async def default_project() -> str | None:
    return (await asyncio.to_thread(_default))[1]


async def headers(credentials: Any | None) -> dict[str, str]:
    credentials = credentials or (await asyncio.to_thread(_default))[0]
    if not credentials.valid:
        await asyncio.to_thread(_refresh, credentials)
    billed = getattr(credentials, "quota_project_id", None)
    return {
        "authorization": f"Bearer {credentials.token}",
        **({"x-goog-user-project": billed} if billed else {}),
    }


def _google_auth() -> Any:
    try:
        import google.auth.transport.requests
    except ImportError:
        raise ModelAuthError(
            "Vertex AI needs google-auth. Install Perdure with its `vertex` extra."
        ) from None
    return google.auth


def _default() -> tuple[Any, str | None]:
    with _lock:
        return _find_default()


@functools.cache
def _find_default() -> tuple[Any, str | None]:
    auth = _google_auth()
    try:
        credentials, project = auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    except auth.exceptions.GoogleAuthError as error:
        raise ModelAuthError(f"{error} Set GOOGLE_APPLICATION_CREDENTIALS, or pass credentials=.") from None
    return credentials, project


def _refresh(credentials: Any) -> None:
    auth = _google_auth()
    try:
        with _lock:  # Of many calls that find the token expired, one renews it.
            if not credentials.valid:
                credentials.refresh(auth.transport.requests.Request())
    except auth.exceptions.GoogleAuthError as error:
        passing = error.retryable or isinstance(error, auth.exceptions.TransportError)
        kind = ModelConnectionError if passing else ModelAuthError
        raise kind(f"The Google credentials could not be renewed: {error}") from None
