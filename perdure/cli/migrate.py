"""`perdure migrate`."""

from pathlib import Path
from typing import Annotated

import typer

from perdure import settings
from perdure.cli.running import run
from perdure.store import Store


def migrate(
    store: Annotated[
        str | None,
        typer.Option(envvar="PERDURE_STORE", help="The store's address.", show_default=".perdure/store.db"),
    ] = None,
) -> None:
    """Create the store's tables, or bring them up to date. It needs no Temporal."""
    run(_migrate(store or settings.store_in(Path(settings.FOLDER))))


async def _migrate(url: str) -> None:
    store = await Store.open(url)
    try:
        ((version,),) = await store.db.all("SELECT version FROM meta")
        print(f"The store {store.db.name} is at schema version {version}.")
    finally:
        await store.close()
