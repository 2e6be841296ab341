"""Reading a batch from JSON Lines. A bad line spoils only itself."""

import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json

from perdure.errors import InvalidInputError

STDIN = Path("-")


@dataclass(frozen=True)
class Line:
    """It has a `message`, or else a `fault`."""

    number: int
    id: str | int | None = None
    message: str = ""
    fault: str = ""


def read_lines(path: Path) -> list[Line]:
    try:
        text = (sys.stdin.buffer.read() if path == STDIN else path.read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"Line {number} of {path} is not UTF-8. Save the file as UTF-8.") from None
    # Not `splitlines`, which also splits at U+2028 and others that a JSON string may hold.
    return [_parse(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _parse(number: int, text: str) -> Line:
    try:
        value = from_json(text)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        return Line(number, fault=f"The line is not one JSON value: {cause}.")
    if isinstance(value, str):
        return Line(number, message=value)
    if not isinstance(value, dict):
        return Line(number, fault='The line must be a JSON string, or an object with "message".')
    id, message = value.get("id"), value.get("message")
    if not isinstance(id, str | int | None):
        return Line(number, fault='"id" must be a string or a whole number.')
    if not isinstance(message, str):
        return Line(number, id, fault='The object needs a "message" that is a string.')
    return Line(number, id, message)
