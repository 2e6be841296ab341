"""`perdure batch`."""

import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from perdure.batch import Batch, BatchItem
from perdure.cli.batch_input import STDIN, Line, read_lines
from perdure.cli.common import INTERRUPTED, Roles, Tenant, User, json_line, tell, with_client
from perdure.client import Client
from perdure.errors import Failure, InvalidInputError
from perdure.principal import Principal

Record = dict[str, Any]


def batch(
    agent: Annotated[str, typer.Argument(help="The name of an agent that a worker serves.")],
    input: Annotated[
        Path, typer.Argument(help='JSON Lines: strings, or objects with "message" and "id". - is stdin.')
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where the results go.", show_default="stdout")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Sessions at once.")] = 16,
    id: Annotated[
        str | None,
        typer.Option(help="Names the batch. A new name runs it afresh.", show_default="the file's name"),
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
    # The library's default is a digest of all the messages, which mending one line would change.
    name = id if id is not None else "stdin" if input == STDIN else input.name

    async def work(client: Client) -> Counter[str]:
        items = client.map(
            agent,
            [line.message for line in lines if not line.fault],
            concurrency=concurrency,
            id=name,
            principal=Principal(tenant, user, roles or ()),
            retry_failed=retry_failed,
        )
        with _opened(output) as file:
            return await _write(_records(lines, items), lines, file)

    try:
        counts = with_client(work, agent=agent)
    except KeyboardInterrupt:
        tell("Stopped. Items that began go on. Run the same command to carry on.")
        raise typer.Exit(INTERRUPTED) from None
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    tell(f"Batch {name!r}: {summary}. Under this name finished items never run again; --id gives another.")
    if counts.keys() - {"completed", "max_steps"}:
        raise typer.Exit(1)


def _opened(path: Path | None) -> AbstractContextManager[TextIO]:
    try:
        return path.open("w", encoding="utf-8") if path else nullcontext(sys.stdout)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None


async def _records(lines: list[Line], items: Batch) -> AsyncIterator[Record]:
    """One for each line, as they end."""
    for line in lines:
        if line.fault:
            yield _record(line, BatchItem(0, "", "", error=InvalidInputError(line.fault)))
    good = [line for line in lines if not line.fault]
    async for item in items:
        yield _record(good[item.index], item)


def _record(line: Line, item: BatchItem) -> Record:
    return {
        "line": line.number,
        "id": line.id,
        "status": item.result.status if item.result else "failed",
        "output": item.output,
        "error": item.error and Failure.of(item.error).model_dump(include={"type", "message"}),
        "session_id": item.session_id or None,
        "usage": item.result and item.result.usage,
    }


async def _write(records: AsyncIterator[Record], lines: list[Line], file: TextIO) -> Counter[str]:
    """In the input's order, each as soon as those before it are there."""
    counts: Counter[str] = Counter()
    ended: dict[int, Record] = {}
    due = [line.number for line in reversed(lines)]
    with _progress_bar(shares_screen=file.isatty()) as bar:
        task = bar.add_task("", total=len(lines))
        async for record in records:
            counts[record["status"]] += 1
            if record["error"]:
                tell(f"Line {record['line']}: {record['error']['message']}")
            ended[record["line"]] = record
            while due and due[-1] in ended:
                target = sys.stdout if file.isatty() else file  # The bar's stand-in, which prints above it.
                print(json_line(ended.pop(due.pop())), file=target, flush=True)
            bar.update(task, advance=1, description=f"{counts['failed']} failed")
    return counts


def _progress_bar(*, shares_screen: bool) -> Progress:
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.description}",
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        redirect_stdout=shares_screen,
        disable=not sys.stderr.isatty(),
    )
