"""Writing a batch's results as JSON Lines, under a progress bar."""

import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from perdure.batch import BatchItem
from perdure.cli.batch_input import Line
from perdure.cli.output import json_line, tell
from perdure.errors import Failure, InvalidInputError

Record = dict[str, Any]


def record_of(line: Line, item: BatchItem) -> Record:
    return {
        "line": line.number,
        "id": line.id,
        "status": item.result.status if item.result else "failed",
        "output": item.output,
        "error": item.error and Failure.of(item.error).model_dump(include={"type", "message"}),
        "session_id": item.session_id or None,
        "usage": item.result and item.result.usage,
    }


async def write(records: AsyncIterator[Record], lines: list[Line], path: Path | None) -> Counter[str]:
    """In the input's order, each as soon as those before it are there. Counts them by status."""
    counts: Counter[str] = Counter()
    ended: dict[int, Record] = {}
    due = [line.number for line in reversed(lines)]
    with _opened(path) as file, _progress_bar(shares_screen=file.isatty()) as bar:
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


def _opened(path: Path | None) -> AbstractContextManager[TextIO]:
    try:
        return path.open("w", encoding="utf-8") if path else nullcontext(sys.stdout)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None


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
