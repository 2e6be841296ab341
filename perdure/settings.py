"""Finding Temporal and the store."""

import asyncio
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from temporalio.client import Client as TemporalClient
from temporalio.envconfig import ClientConfig

from perdure.errors import ConfigurationError, UnavailableError

FOLDER = ".perdure"
CONNECT_SECONDS = 10


async def connect_temporal(temporal: TemporalClient | str | None, **options: Any) -> TemporalClient:
    """A user's own client as it is. Otherwise Temporal's usual variables and profiles decide."""
    if isinstance(temporal, TemporalClient):
        return temporal
    try:
        config: dict[str, Any] = {**ClientConfig.load_client_connect_config(), **options}
    except Exception as error:
        raise ConfigurationError(f"Temporal's settings cannot be read: {error}") from None
    address = config["target_host"] = temporal or config.get("target_host") or "localhost:7233"
    try:
        return await asyncio.wait_for(TemporalClient.connect(**config), CONNECT_SECONDS)
    except (RuntimeError, ValueError, TimeoutError) as error:
        # The SDK's text is a dump of nested Rust errors, and the innermost message is the cause.
        cause = [str(error), *re.findall(r'message: "(.*?)"', str(error))][-1] or "It did not answer"
        raise UnavailableError(
            f"Cannot reach Temporal at {address}. Start one with `perdure dev`, or set TEMPORAL_ADDRESS. "
            f"({cause})"
        ) from None


def store_in(folder: Path) -> str:
    """The address of a folder's store. Conversations are private, and do not belong in git."""
    try:
        folder.mkdir(mode=0o700, parents=True)
        (folder / ".gitignore").write_text("*\n")
    except FileExistsError:
        pass
    except OSError as error:
        raise ConfigurationError(f"Cannot create the folder {folder}: {error}.") from None
    return f"sqlite:///{folder.absolute() / 'store.db'}"


def store_url(store: str | None, temporal: TemporalClient) -> str:
    if url := store or os.environ.get("PERDURE_STORE"):
        return url
    address = temporal.service_client.config.target_host
    host = urlsplit(address if "//" in address else f"//{address}").hostname or ""
    if host not in ("localhost", "::1") and not host.startswith("127."):
        raise ConfigurationError(
            f"Temporal is on another host ({address}), where a local store would not be shared. "
            "Set PERDURE_STORE to the database that all clients and workers use."
        )
    return store_in(Path(FOLDER))
