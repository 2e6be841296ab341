"""From the bytes of a reply to JSON events: server-sent events, JSON lines, or one JSON document."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from perdure.errors import ModelOutputError, ModelServerError
from perdure.text import MAX_BYTES

Json = dict[str, Any]

DONE: Json = {"type": "[DONE]"}
"""The event that stands for `data: [DONE]`."""

# Unreadable data under any other event name is a gateway's own chatter, and no part of the reply.
_REPLY_EVENTS = (b"message", b"content_block", b"response.")
_UNREADABLE = object()
_decode = json.JSONDecoder(strict=False).decode


def garbled(what: object) -> ModelServerError:
    return ModelServerError(f"The reply is garbled: {str(what)[:4000]}")


def parse(data: bytes | bytearray) -> Any:
    """The JSON value, or an object of no JSON type."""
    try:
        return _decode(data.decode())
    except (ValueError, RecursionError):
        return _UNREADABLE


def _grow(buffer: bytearray, more: bytes) -> None:
    buffer += more
    if len(buffer) > MAX_BYTES:
        raise ModelOutputError(f"The reply has a line or event over the limit of {MAX_BYTES >> 20} MB.")


class Framer:
    """Tells the framing from the lines themselves, since servers mix framings and mislabel them.

    Attributes:
        stray: Text that belongs to no event. It can explain why a reply ended early.
    """

    def __init__(self) -> None:
        self.stray = bytearray()
        self._line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data = bytearray()
        self._document = bytearray()
        self._json_lines = False

    def feed(self, chunk: bytes) -> Iterator[Json]:
        # Bytes split on CR and LF alone. Text would also split on U+2028, which JSON strings may hold.
        for piece in chunk.splitlines(keepends=True):
            after_cr, self._after_cr = self._after_cr, piece.endswith(b"\r")
            if after_cr and piece == b"\n":
                continue
            line = piece.rstrip(b"\r\n")
            if len(line) == len(piece):
                _grow(self._line, piece)
                continue
            if self._line:
                _grow(self._line, line)
                line = bytes(self._line)
                self._line.clear()
            yield from self._read_line(line)

    def close(self) -> Iterator[Json]:
        """The events that lack only their line end. What was cut short is left in `stray`."""
        yield from self._read_line(bytes(self._line))
        for rest in (self._data, self._document):
            value = parse(rest)
            if value is not _UNREADABLE:
                yield from self._events(value)
            elif self._name == b"error" and rest:
                yield {"error": rest.decode(errors="replace")}
            else:
                self.stray += rest

    def _read_line(self, line: bytes) -> Iterator[Json]:
        line = line.removeprefix(codecs.BOM_UTF8)
        if line.startswith(b"data:"):
            if self._document:
                yield from self._end(self._document, name=b"")
            yield from self._read_data(line[5:].strip())
        elif not line:
            if self._data:
                yield from self._end(self._data, self._name)
            self._name = b""
        elif line.startswith(b"event:"):
            self._name = line[6:].strip()
        elif line.startswith(b"error:"):  # llama.cpp's own field.
            self._name = b"error"
            yield from self._read_data(line[6:].strip())
        elif not line.startswith((b":", b"id:", b"retry:")):
            yield from self._read_bare(line)

    def _read_data(self, data: bytes) -> Iterator[Json]:
        if self._data:
            _grow(self._data, b"\n" + data)
        elif data == b"[DONE]":
            yield DONE
        elif (value := parse(data)) is not _UNREADABLE:
            # No waiting for the blank line, which some servers leave out.
            yield from self._events(value)
        elif not data.startswith(b":"):
            _grow(self._data, data)

    def _read_bare(self, line: bytes) -> Iterator[Json]:
        if self._document:
            if self._json_lines:
                raise garbled(self._document.decode(errors="replace"))
            _grow(self._document, b"\n" + line)
        elif not line.lstrip().startswith((b"{", b"[")) and not self._json_lines:
            _grow(self.stray, line + b"\n")
        elif (value := parse(line)) is not _UNREADABLE:
            self._json_lines = True
            yield from self._events(value)
        else:
            # A lone bracket opens an indented document. Any other bad line is a cut only if it is the last.
            self._json_lines = self._json_lines and line.strip() not in (b"{", b"[", b"[{")
            _grow(self._document, line.strip())

    def _end(self, buffer: bytearray, name: bytes) -> Iterator[Json]:
        value, text = parse(buffer), buffer.decode(errors="replace")
        buffer.clear()
        if value is not _UNREADABLE:
            yield from self._events(value)
        elif name == b"error":
            yield {"error": text}
        elif not name or name.startswith(_REPLY_EVENTS):
            raise garbled(text)

    def _events(self, value: Any) -> Iterator[Json]:
        for event in value if isinstance(value, list) else (value,):
            if self._name == b"error" and not (isinstance(event, dict) and event.get("error")):
                yield {"error": event or "The server sent an error with no text."}
            elif isinstance(event, dict):
                yield event
