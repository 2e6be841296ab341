"""Timing what Perdure's own workloads do from the harness's process."""

import time
from collections.abc import Awaitable, Callable
from statistics import median

from benchmarks.script import Script
from benchmarks.stack import Stack
from perdure import Session

Action = Callable[[], Awaitable[object]]


async def elapsed_ms(action: Action) -> float:
    began = time.perf_counter()
    await action()
    return (time.perf_counter() - began) * 1000


async def median_ms(action: Action, times: int) -> float:
    """After one run to warm up."""
    await action()
    return median([await elapsed_ms(action) for _ in range(times)])


async def checked_turn(stack: Stack, session: Session, script: Script) -> None:
    stack.check([script], [(await session.run(script.prompt)).output])
