"""`perdure batch`."""

import asyncio
import shlex
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from perdure.batch import Batch, BatchItem
from perdure.cli.approvals import call_in, command_to_approve, inbox
from perdure.cli.batch_input import STDIN, Line, read_lines
from perdure.cli.batch_output import Record, record_of, write
from perdure.cli.connecting import AgentName, Roles, Tenant, User, with_client
from perdure.cli.output import tell
from perdure.cli.running import INTERRUPTED, first_of
from perdure.client import Client
from perdure.errors import InvalidInputError, NotFoundError, UnavailableError
from perdure.principal import Principal

APPROVAL_POLL_SECONDS = 2


def batch(
    agent: AgentName,
    input: Annotated[
        Path, typer.Argument(help='JSON Lines: strings, or objects with "message" and "id". - is stdin.')
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where the results go.", show_default="stdout")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Sessions at once.")] = 16,
    id: Annotated[
        str | None,
        typer.Option(
            help="Names the batch. An old id keeps what is done, and a new one runs it afresh.",
            show_default="a digest of the messages",
        ),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Resume the items that failed or were interrupted.")
    ] = False,
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
) -> None:
    """Run each line of a file in its own session. Run again, it repeats nothing that finished."""
    lines = read_lines(input)
    if not lines:
        raise InvalidInputError(f"{input} has no messages.")
    if output and input != STDIN and output.exists() and output.samefile(input):
        raise InvalidInputError("--output would overwrite the input.")
    principal = Principal(tenant, user, roles or ())
    messages = [line.message for line in lines if not line.fault]

    async def work(client: Client) -> int:
        items = client.map(
            agent, messages, concurrency=concurrency, id=id, principal=principal, retry_failed=retry_failed
        )
        return await Run(client, principal, lines, items).to(output)

    try:
        raise typer.Exit(with_client(work, agent=agent))
    except KeyboardInterrupt:
        tell("Stopped. Items that began go on. Run the same command to carry on.")
        raise typer.Exit(INTERRUPTED) from None


class Run:
    """One run of a batch, which tells the person what the results alone would hide."""

    def __init__(self, client: Client, principal: Principal, lines: list[Line], items: Batch) -> None:
        self._client, self._principal, self._lines, self._items = client, principal, lines, items
        self._began = datetime.now(UTC)
        self._inherited = 0

    async def to(self, output: Path | None) -> int:
        """Returns the exit code."""
        tell(f"Batch {self._items.id}. To change the input and keep what is done, pass {self._same_id}.")
        counts = await first_of(write(self._records(), self._lines, output), self._announce_approvals())
        self._sum_up(counts)
        return int(bool(counts.keys() - {"completed", "max_steps"}))

    @property
    def _same_id(self) -> str:
        return shlex.join(["--id", self._items.id])

    async def _records(self) -> AsyncIterator[Record]:
        """One for each line, as they end."""
        for line in self._lines:
            if line.fault:
                yield record_of(line, BatchItem(0, "", "", error=InvalidInputError(line.fault)))
        good = [line for line in self._lines if not line.fault]
        async for item in self._items:
            with suppress(NotFoundError, UnavailableError):  # A count is not worth losing a result for.
                info = await self._client.session(id=item.session_id, principal=self._principal).info()
                self._inherited += info.created_at < self._began
            yield record_of(good[item.index], item)

    async def _announce_approvals(self) -> NoReturn:
        """Otherwise the batch would seem to hang."""
        told: set[str] = set()
        owner = Principal(self._principal.tenant_id, self._principal.user_id)  # A role sees others' too.
        while True:
            with suppress(UnavailableError):
                for request in await inbox(self._client, owner):
                    if request.session_id.startswith("batch-") and request.id not in told:
                        told.add(request.id)
                        tell(f"{call_in(request)} needs approval: {command_to_approve(request, owner)}")
            await asyncio.sleep(APPROVAL_POLL_SECONDS)

    def _sum_up(self, counts: Counter[str]) -> None:
        tell(f"{', '.join(f'{count} {status}' for status, count in sorted(counts.items()))}.")
        if self._inherited:
            tell(f"{self._inherited} of them came from an earlier run. A new --id runs them all afresh.")
        if counts["failed"] or counts["interrupted"]:
            tell(f"Mend the cause, then run it again with {self._same_id} --retry-failed.")
