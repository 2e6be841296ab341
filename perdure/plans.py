"""What crosses Temporal: positions and short previews, never the transcript.

These are plain JSON, so they work with any data converter and cost nothing to convert.
Running workflows hold them in their history: add only optional keys.
"""

from datetime import timedelta
from typing import Any, Literal, NotRequired, TypedDict

from perdure.text import shorten

WORKFLOW = "PerdureSession"
PREVIEW_BYTES = 600
TASK_TIMEOUT = timedelta(seconds=8)
"""How long a worker that dies inside a workflow task holds up its session."""

Work = Literal["model", "tools", "compact", "callbacks", "rest", "gone"]


def task_queue(agent: str) -> str:
    return f"perdure.{agent}"


def preview(text: str) -> str:
    return shorten(text, PREVIEW_BYTES)


class Start(TypedDict):
    """The workflow's input. A ticket numbers each request (send, resume, decide) that the store accepted."""

    session: str
    store: str
    ticket: int


class Job(TypedDict):
    """An activity's input. The epoch counts turn endings, so a job from before an ending does nothing."""

    session: str
    store: str
    epoch: int
    call: NotRequired[str]
    arguments: NotRequired[str]
    ticket: NotRequired[int]
    chain: NotRequired[str]


class PlannedCall(TypedDict):
    id: str
    name: str
    arguments: NotRequired[str]


class Plan(TypedDict):
    """What is due next, as the store saw it."""

    next: Work
    epoch: int
    ticket: int
    status: str
    label: NotRequired[str]
    calls: NotRequired[list[PlannedCall]]
    sequential: NotRequired[bool]
    text: NotRequired[str]
    idle_seconds: NotRequired[float]
    max_events: NotRequired[int]


class Child(TypedDict):
    workflow_id: str
    start: Start


class Outcome(TypedDict, total=False):
    """A tool activity's result. `then` is there once the call's step, or its turn, is over."""

    result: str
    error: str
    awaits_approval: bool
    expires_in: float
    child: Child
    then: Plan


class Note(TypedDict):
    """The argument of a signal from the SDK, which has already written its request to the store."""

    session: str
    ticket: int
    call: NotRequired[str]


def remove_previews(result: Any) -> None:
    """Leave only positions and names in a plan or an outcome."""
    for part in (result, result.get("then", {})):
        part.pop("text", None)
        part.pop("result", None)
        for call in part.get("calls", ()):
            call.pop("arguments", None)


GONE: Plan = {"next": "gone", "epoch": 0, "ticket": 0, "status": "idle"}
