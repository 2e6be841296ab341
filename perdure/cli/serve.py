"""The command that serves the HTTP API."""

import asyncio
from typing import Annotated

import typer

from perdure.cli.output import tell
from perdure.cli.running import run, until_stopped


def serve(
    host: Annotated[str, typer.Option(help="Any but loopback needs PERDURE_API_KEYS.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free port.")] = 8000,
    temporal_ui: Annotated[
        str | None, typer.Option(help="The Temporal UI's address, for links. By default PERDURE_TEMPORAL_UI.")
    ] = None,
) -> None:
    """Serve sessions over HTTP. It needs no agent code."""
    from perdure.server import create_app, serving

    async def main() -> None:
        async with serving(create_app(temporal_ui=temporal_ui), host, port) as url:
            tell(f"Serving on {url}")
            await asyncio.Event().wait()

    run(until_stopped(main()), service=True)
