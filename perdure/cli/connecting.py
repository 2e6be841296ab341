"""For the commands that act as a client: their options, and the connection."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated

import typer

from perdure.cli.output import tell
from perdure.cli.running import T, run
from perdure.client import Client
from perdure.directory import Directory
from perdure.link import Link
from perdure.results import Page

AgentName = Annotated[str, typer.Argument(help="The name of an agent that a worker serves.")]
Tenant = Annotated[str | None, typer.Option(help="Act as an owner in this tenant.")]
User = Annotated[str | None, typer.Option(help="Act as this user.")]
Roles = Annotated[list[str] | None, typer.Option("--role", help="Act with this role. Can be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def with_client(action: Callable[[Client], Awaitable[T]], *, agent: str | None = None) -> T:
    """A wrong `agent` is refused before the action begins."""

    async def connected() -> T:
        link = await Link.open(None, None)
        async with Client(link) as client:
            if agent is not None:
                await Directory(link).require(agent)
            elif not await client.agents():  # Most likely the wrong folder, where all would look empty.
                tell(
                    f"No worker has used the store {link.store.db.name}. "
                    "Run this in the worker's folder, or give both the same PERDURE_STORE."
                )
            return await action(client)

    return run(connected())


async def pages(fetch: Callable[..., Awaitable[Page[T]]]) -> AsyncIterator[T]:
    after = None
    while True:
        page = await fetch(after=after)
        for item in page:
            yield item
        if not (after := page.next):
            return
