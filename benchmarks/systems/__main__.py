"""One process of a system: `python -m benchmarks.systems MODULE worker|client`.

A module's `work()` is its Temporal worker. Its `connect()` yields a client with `turn(id, prompt)`, and
perhaps `stream(id, prompt)` and `resume(id)`. The client's process obeys the harness, a JSON line at a time.
"""

import asyncio
import importlib
import json
import os
import sys
import time
import traceback
from types import ModuleType
from typing import Any

import uvloop


async def turns(client: Any, prompts: dict[str, str], at_once: int) -> dict[str, Any]:
    waiting, answers = iter(prompts.items()), []

    async def lane() -> None:
        for id, prompt in waiting:
            answers.append(await client.turn(id, prompt))

    began = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(at_once)))
    return {"seconds": time.perf_counter() - began, "answers": answers}


async def streams(client: Any, prompts: dict[str, str]) -> list[list[tuple[float, str]]]:
    """Each stream's pieces of text, with the time at which each arrived."""

    async def view(id: str, prompt: str) -> list[tuple[float, str]]:
        return [(time.time(), text) async for text in client.stream(id, prompt)]

    return await asyncio.gather(*(view(*each) for each in prompts.items()))


async def resume(client: Any, id: str) -> str:
    return str(await client.resume(id))


async def obey(module: ModuleType) -> None:
    commands = {command.__name__: command for command in (turns, streams, resume)}
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    async with module.connect() as client:
        print(json.dumps({"result": "ready"}), file=replies)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, arguments = json.loads(line)
            try:
                reply = {"result": await commands[name](client, **arguments)}
            except Exception as error:
                traceback.print_exc()
                reply = {"error": f"{type(error).__name__}: {error.__cause__ or error}"}
            print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    system = importlib.import_module(f"benchmarks.systems.{sys.argv[1]}")
    uvloop.run(system.work() if sys.argv[2] == "worker" else obey(system))
