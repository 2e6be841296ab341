"""The side-effect file. Tools and the model write to it, so it knows what ran without asking Perdure."""

import os
import time
from typing import NamedTuple

from support.kit import Effects


class Line(NamedTuple):
    what: str
    label: str
    detail: str
    pid: int
    time: float


def note(what, label, detail="-"):
    Effects().record(f"{what} {label} {detail} {os.getpid()} {time.time()}")


def read(effects):
    rows = (row for row in map(str.split, effects.lines()) if len(row) == len(Line._fields))
    return [Line(what, label, detail, int(pid), float(at)) for what, label, detail, pid, at in rows]
