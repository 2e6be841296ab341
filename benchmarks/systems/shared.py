"""What every system's agent is made of. Each tool records its call, so that the harness can count them."""

import asyncio
import os
from pathlib import Path

FOLDER = Path(os.environ["BENCH_FOLDER"])
MODEL_URL = os.environ["BENCH_MODEL_URL"]
MODEL, API_KEY = "scripted", "unused"
INSTRUCTIONS = "Use the tools, then answer."

_effects = os.open(FOLDER / "effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def echo(text: str) -> str:
    """Repeat a text."""
    os.write(_effects, f"{text}\n".encode())
    return text


async def page(text: str) -> str:
    """Fetch a page of 2 KB."""
    return (await echo(text)).ljust(2048, ".")


async def slow(text: str) -> str:
    """Take effect, then wait for a second."""
    await echo(text)
    await asyncio.sleep(1)
    return text
