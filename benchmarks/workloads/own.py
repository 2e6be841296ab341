"""The workloads that only Perdure runs: no peer has the feature, or Perdure is set against itself."""

import asyncio
import itertools
import time
from contextlib import aclosing
from functools import partial
from statistics import median

from benchmarks.figures import Figure, figure, growth
from benchmarks.script import Script, expect, past
from benchmarks.stack import Stack
from benchmarks.systems import AGENT
from benchmarks.workloads.compared import memory_of
from benchmarks.workloads.timing import checked_turn, elapsed_ms, median_ms
from perdure import TextDelta


async def interrupt(stack: Stack) -> list[Figure]:
    await stack.start_worker()
    found = []
    for name, silent in (("streaming model", False), ("silent model", True)):
        _, *times = [await _interrupt_ms(stack, silent) for _ in range(stack.size(16, 2))]
        found += [figure(f"{name}, median", median(times), "ms"), figure(f"{name}, worst", max(times), "ms")]
    return found


async def _interrupt_ms(stack: Stack, silent: bool) -> float:
    session, asked = stack.sdk.session(AGENT), (await stack.model_stats())["requests"]
    turn = await session.send(Script(extra="wait_ms=60000" if silent else "words=3000 gap_ms=20").prompt)
    ending = asyncio.create_task(turn.result())
    while (await stack.model_stats())["requests"] == asked:
        await asyncio.sleep(0.01)
    if not silent:
        async with aclosing(turn.events()) as events:
            await anext(event async for event in events if isinstance(event, TextDelta))
    await asyncio.sleep(0.05)
    began = time.perf_counter()
    await stack.temporal.client.get_workflow_handle(session.workflow_id).signal("interrupt")
    result = await ending
    seconds = time.perf_counter() - began
    expect("the ending", (result.status, not result.output), ("interrupted", silent))
    return seconds * 1000


async def old_session(stack: Stack) -> list[Figure]:
    """Both pasts are imported. The steps around each mark really run, and each turn begins by compacting."""
    await stack.start_worker("compacting")
    marks, turns, steps = (50, stack.size(5000, 200)), stack.size(6, 1), 10
    sessions = [stack.sdk.session(AGENT, memory=past(mark - 40)) for mark in marks]
    times: list[list[float]] = [[], []]
    for _ in range(1 + turns):
        for session, own in zip(sessions, times, strict=True):
            own.append(await elapsed_ms(partial(checked_turn, stack, session, Script(rounds=steps - 1))))
    for session in sessions:
        expect("compacted", (await session.memory()).compaction is not None, True)
    early, late = (median(own[1:]) / steps for own in times)
    return [growth(f"step {marks[0]} -> {marks[1]:,}", early, late)]


async def stored(stack: Stack) -> list[Figure]:
    await stack.start_worker()
    few, many, memory = stack.size(100, 20), stack.size(10_000, 60), past(5)
    for _ in range(stack.size(20, 1)):  # Or the first measurement would be the colder one.
        await checked_turn(stack, stack.sdk.session(AGENT), Script())
    found = []
    for first, count in ((0, few), (few, many)):
        for start in range(first, count, 100):
            ids = (f"stored-{number}" for number in range(start, min(start + 100, count)))
            await asyncio.gather(*(stack.sdk.session(AGENT, id, memory=memory).info() for id in ids))
        found.append(await _use_stored(stack, range(first, count)))
    return [
        growth(
            f"{name}, {few} -> {many:,}", *(each[name] for each in found), "MB" if "memory" in name else "ms"
        )
        for name in found[0]
    ]


async def _use_stored(stack: Stack, numbers: range) -> dict[str, float]:
    times = stack.size(40, 2)
    picked = [stack.sdk.session(AGENT, f"stored-{n}") for n in numbers[:: len(numbers) // (times + 1)]]
    to_open, sends, turns = itertools.cycle(picked), [], []

    async def list_page() -> None:
        expect("sessions on a page", len(await stack.sdk.sessions(limit=20)), 20)

    async def open_one() -> None:
        expect("steps", len((await next(to_open).memory()).steps), 5)

    found = {"list": await median_ms(list_page, times * 5), "open": await median_ms(open_one, times * 5)}
    for session in picked[:times]:
        script, began = Script(), time.perf_counter()
        turn = await session.send(script.prompt)
        sends.append((time.perf_counter() - began) * 1000)
        stack.check([script], [(await turn.result()).output])
        turns.append((time.perf_counter() - began) * 1000)
    return found | {"send": median(sends), "turn": median(turns), "worker memory": memory_of(stack.worker)}


async def workers(stack: Stack) -> list[Figure]:
    """Each has 2 slots, and each turn has a tool that waits a second. More slots would fill two cores."""
    await stack.start_client()
    rates = []
    for running, count in ((0, 1), (1, 3)):
        for _ in range(count - running):
            await stack.start_worker("few_slots")
        await stack.run([Script(rounds=1) for _ in range(4 * count)], 4 * count)
        scripts = [Script(rounds=1, tool="slow") for _ in range(stack.size(64, 2) * count)]
        rates.append(len(scripts) / await stack.run(scripts, 4 * count))
    return [growth("throughput, 1 -> 3 workers", *rates, "turns/s")]
