"""Reasoning that a host left in the answer, between `<think>` tags."""

from collections.abc import Iterator
from typing import Literal

from perdure.messages import Delta

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Only a tag that opens the reply counts, so that an answer can talk about such tags."""

    def __init__(self) -> None:
        self._state: Literal["before", "thinking", "after", "answer"] = "before"
        self._held = ""

    def feed(self, text: str) -> Iterator[Delta]:
        text, self._held = self._held + text, ""
        if self._state == "before":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "thinking", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and len(text) < 64:
                self._held = text
                return
            else:
                self._state = "answer"
        if self._state == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._state = "after"
            elif (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            if thought:
                yield Delta(reasoning=thought)
        if self._state == "after" and (text := text.lstrip()):
            self._state = "answer"
        if text:
            yield Delta(content=text)

    def flush(self) -> Iterator[Delta]:
        if self._held:
            yield Delta(reasoning=self._held) if self._state == "thinking" else Delta(content=self._held)
