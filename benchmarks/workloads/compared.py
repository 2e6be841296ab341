"""The workloads that peers run too."""

import asyncio
import time
from contextlib import suppress
from itertools import accumulate
from statistics import median, quantiles

import psutil

from benchmarks.figures import Figure, figure
from benchmarks.script import ANSWER, Failed, Script, expect
from benchmarks.stack import Stack

TOKENS_A_SECOND = 50


def memory_of(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


def _cpu_ms(process: psutil.Process) -> float:
    times = process.cpu_times()
    return (times.user + times.system) * 1000


async def _warm_start(stack: Stack) -> None:
    await stack.start()
    await stack.run([Script(rounds=3)])


async def _history_mb(stack: Stack, script: Script) -> float:
    return sum(event.ByteSize() for event in await stack.history(script)) / 1e6


async def turns(stack: Stack, warm_up: int, measured: int) -> list[Figure]:
    at_once, count = stack.size(32, 2), stack.size(measured, 4)
    await stack.start()
    await stack.run([Script(rounds=3) for _ in range(stack.size(warm_up, 2))], at_once)
    processes = {"worker": stack.worker}
    if stack.system.on_temporal:
        processes |= {"client": stack.client, "server": stack.server}
    before = {name: _cpu_ms(process) for name, process in processes.items()}
    seconds = await stack.run(scripts := [Script(rounds=3) for _ in range(count)], at_once)
    found = [figure("throughput", count / seconds, "turns/s", "higher")]
    for name, process in processes.items():
        found.append(figure(f"{name} CPU a turn", (_cpu_ms(process) - before[name]) / count, "ms"))
    found.append(figure("worker memory", memory_of(stack.worker), "MB"))
    if stack.system.on_temporal:
        found.append(figure("history a turn", len(await stack.history(scripts[0])), "events"))
    return found


async def _hundred_pages(stack: Stack, script: Script) -> list[Figure]:
    seconds = await stack.run([script])
    # A system that left results out of its prompts would have done less work.
    owed = sum(len(script.extra) + 2048 * step for step in range(script.rounds + 1))
    if (sent := (await stack.model_stats())["request_bytes"]) < owed:
        raise Failed(f"the model got {sent} bytes, and the prompts have {owed}")
    history = [figure("history", await _history_mb(stack, script), "MB")] if stack.system.on_temporal else []
    return [figure("time", seconds, "s"), *history]


async def long_turn(stack: Stack) -> list[Figure]:
    await _warm_start(stack)
    return await _hundred_pages(stack, Script(rounds=stack.size(100, 5), tool="page"))


async def big_message(stack: Stack) -> list[Figure]:
    await _warm_start(stack)
    script = Script(rounds=stack.size(100, 3), tool="page", extra="word " * 160_000)
    try:
        return await _hundred_pages(stack, script)
    except Failed as error:
        raise Failed(f"at {await _history_mb(stack, script):.0f} MB of history: {error}") from None


async def streams(stack: Stack, count: int, seconds: int) -> list[Figure]:
    await stack.start()
    await _view(stack, min(count, 4), 10)
    seen = await _view(stack, stack.size(count, min(count, 3)), stack.size(seconds * TOKENS_A_SECOND, 20))
    delays = [(arrived - sent) * 1000 for stream in seen for sent, arrived in stream]
    # A system that starts its streams slowly, or reads them one after another, has had an easier job.
    edges = sorted(edge for stream in seen for edge in ((stream[0][0], 1), (stream[-1][0], -1)))
    return [
        figure("median delay", median(delays), "ms"),
        figure("p99 delay", quantiles(delays, n=100, method="inclusive")[-1], "ms"),
        figure("most streams open at once", max(accumulate(step for _, step in edges)), "", None),
    ]


async def _view(stack: Stack, count: int, tokens: int) -> list[list[tuple[float, float]]]:
    """For each token of each stream, when the model sent it and when the viewer had it."""
    scripts = [Script(extra=f"words={tokens} gap_ms={1000 / TOKENS_A_SECOND} stamp=1") for _ in range(count)]
    pieces = await stack.ask("streams", prompts={script.id: script.prompt for script in scripts})
    seen = [[(float(word), at) for at, text in stream for word in text.split()] for stream in pieces]
    expect("tokens in each stream", {len(stream) for stream in seen}, {tokens})
    expect("streams out of order", sum(stream != sorted(stream) for stream in seen), 0)
    return seen


async def crash(stack: Stack) -> list[Figure]:
    await _warm_start(stack)
    script = Script(rounds=1, tool="slow")
    turn = asyncio.create_task(stack.ask("turns", prompts={script.id: script.prompt}, at_once=1))
    stack.closing.callback(turn.cancel)
    while not (effects := stack.new_effects()) and not turn.done():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)  # Checkpoints that are written in the background get time to land.
    if turn.done():
        raise Failed(f"the turn ended before the kill: {turn.result()}")
    stack.worker.kill()
    began = time.perf_counter()
    if stack.system.on_temporal:
        await stack.start_worker()
        (answer,) = (await turn)["answers"]
    else:
        with suppress(Failed):  # Its caller died with it.
            await turn
        await stack.start_worker()
        answer = await stack.ask("resume", id=script.id)
    seconds = time.perf_counter() - began
    effects += stack.new_effects()
    expect("the answer", answer.strip(), ANSWER)
    expect("the calls", set(effects), set(script.effects))
    return [figure("time to finish", seconds, "s"), figure("side effects", len(effects), "")]


async def start(stack: Stack) -> list[Figure]:
    """Some systems import much at their first call, so the first turn and the memory after it count too."""
    if stack.system.on_temporal:
        await stack.start_client()  # It imports the same modules, so it also warms the file cache.
    seconds = await stack.start_worker()
    idle = memory_of(stack.worker)
    first_turn = await stack.run([Script(rounds=3)])
    return [
        figure("until ready", seconds, "s"),
        figure("memory when ready", idle, "MB"),
        figure("first turn", first_turn, "s"),
        figure("memory after it", memory_of(stack.worker), "MB"),
    ]
